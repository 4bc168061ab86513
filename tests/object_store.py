"""A real S3 server, moto's, on the loopback interface, behind a relay that a test can cut."""

import contextlib
import os
import socket
import socketserver
import subprocess
import sys
import threading
import time
import uuid
from unittest.mock import patch

import fsspec

SECRET = "secret-of-the-test-server"


class _Relay(socketserver.ThreadingTCPServer):
    """Passes each request on to the server, and notes it. One for which `fails` is true gets a closed connection."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.port, self.requests, self.fails = port, [], lambda line: False


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.port)) as server:
            threading.Thread(target=self._copy, args=(server, self.request), daemon=True).start()
            self._copy(self.request, server)

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if data.startswith((b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")):
                    self.server.requests.append(line := data.partition(b"\r")[0].decode())
                    if self.server.fails(line):
                        break
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(port, process):
    while process.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError("the S3 server did not start")


def environment(port):
    """The variables with which a user points the AWS libraries at a server. None of them then asks another host."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "key-of-the-test-server",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }


@contextlib.contextmanager
def s3_server():
    """Yields the relay, with the environment set for it."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process,
        _Relay(port) as relay,
        patch.dict(os.environ, environment(relay.server_address[1])),
    ):
        try:
            threading.Thread(target=relay.serve_forever, daemon=True).start()
            wait_for_port(port, process)
            yield relay
        finally:
            relay.shutdown()
            process.kill()


def new_bucket():
    name = f"s3://test-{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return name


def upload(files, folder):
    for file in files:
        fsspec.filesystem("s3").put_file(str(file), f"{folder}/{file.name}")
