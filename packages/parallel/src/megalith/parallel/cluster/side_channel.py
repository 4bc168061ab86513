"""Connects each rank to rank 0 with a plain socket, beside the process groups.

It needs no GPU and no name for a network interface, so any thread can use it, even before the ranks know that their
devices match. It also tells of a dead rank, for which NCCL would wait until its timeout. The kernel keeps it
alive, so a rank that is only busy is never taken for dead.
"""

import os
import pickle
import secrets
import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

from torch.distributed import Store

from megalith.parallel.communication.peers import Peers
from megalith.parallel.errors import PeerError

T = TypeVar("T")

ABANDONED = 2
"""The exit status of a rank that was stuck when another was lost."""
GRACE_SECONDS = 10

# A machine that has not answered for a minute and a half is gone.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_GREETING_BYTES = 64
_GREETING_SECONDS = 10


class _Loss(str):
    """Says which rank has gone, and why."""


class SideChannel(Peers):
    """Passes Python values among the ranks, for one thread at a time.

    Once a rank is lost, a process that does not close the channel soon is ended.
    """

    def __init__(self, rank: int, size: int, sockets: dict[int, socket.socket], timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self.loss: str | None = None
        self._hosts = {peer: link.getpeername()[0].removeprefix("::ffff:") for peer, link in sockets.items()}
        self._links = {peer: Connection(_kept_alive(link).detach()) for peer, link in sockets.items()}
        self._inboxes: dict[int, SimpleQueue[Any]] = {peer: SimpleQueue() for peer in sockets}
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="side channel", daemon=True)
        if sockets:
            self._watcher.start()

    @classmethod
    def connect(cls, store: Store, host: str, rank: int, size: int, timeout: float) -> "SideChannel":
        """Connects the ranks, all of which must call this. `host` is rank 0's machine."""
        if rank:
            port, secret = store.get("side channel").decode().split()
            link = socket.create_connection((host, int(port)), timeout)
            link.sendall(f"{secret} {rank}".ljust(_GREETING_BYTES).encode())
            return cls(rank, size, {0: link}, timeout)
        has_ipv6, secret = socket.has_dualstack_ipv6(), secrets.token_hex(16)
        family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
        sockets: dict[int, socket.socket] = {}
        with socket.create_server(("", 0), family=family, backlog=size, dualstack_ipv6=has_ipv6) as server:
            server.settimeout(timeout)
            store.set("side channel", f"{server.getsockname()[1]} {secret}")
            while len(sockets) < size - 1:
                link = server.accept()[0]
                if peer := _greeted_rank(link, secret):
                    sockets[peer] = link
                else:
                    link.close()
        return cls(rank, size, sockets, timeout)

    def close(self, failure: BaseException | None = None) -> None:
        """Closes the connections, after telling the other ranks of this one's `failure`, if any."""
        if failure is not None and self.loss is None:
            reason = str(failure).partition("\n")[0][:500] or type(failure).__name__
            self._tell(_Loss(f"rank {self.rank} on {socket.gethostname()} has failed: {reason}"))
        self._closed.set()
        for link in self._links.values():
            # Closing would not do, since forked loader processes have the connection too.
            with suppress(OSError), socket.socket(fileno=os.dup(link.fileno())) as twin:
                twin.shutdown(socket.SHUT_RDWR)
        if self._links:
            self._watcher.join()
        for link in self._links.values():
            link.close()

    def _collect(self, value: T) -> list[T]:
        if self.rank:
            self._tell(value)
            return []
        return [value, *map(self._receive, range(1, self.size))]

    def _deal(self, values: list[Any]) -> Any:
        if self.rank:
            return self._receive(0)
        self._send({peer: values[peer] for peer in self._links})
        return values[0]

    def _tell(self, value: Any) -> None:
        self._send(dict.fromkeys(self._links, value))

    def _send(self, values: dict[int, Any]) -> None:
        with self._sending:  # So that every rank has its answer before it hears that another has left.
            for peer, value in values.items():
                with suppress(OSError):  # The watcher reports it.
                    self._links[peer].send(value)

    def _receive(self, peer: int) -> Any:
        """Returns the peer's next value. Raises a PeerError after the timeout, or if a rank is lost."""
        try:
            value = self._inboxes[peer].get(timeout=self._timeout)
        except Empty:
            raise PeerError(
                f"rank {self.rank} waited {self._timeout:g} s for rank {peer}; the cause is in that rank's "
                "output, if any."
            ) from None
        if isinstance(value, _Loss):
            self._inboxes[peer].put(value)
            raise PeerError(str(value))
        return value

    def _watch(self) -> None:
        """Reads messages in a thread. When a rank is lost it tells the others, and ends a stuck process."""
        loss = self._read_until_loss()
        if self._closed.is_set():
            return
        self.loss = str(loss)
        if self.rank == 0:
            self._tell(loss)
        for inbox in self._inboxes.values():
            inbox.put(loss)
        if not self._closed.wait(GRACE_SECONDS):
            with suppress(OSError):
                os.write(2, f"Error: {loss}\n".encode(errors="replace"))
            os._exit(ABANDONED)  # No exception reaches a thread that waits in a collective.

    def _read_until_loss(self) -> _Loss:
        """Puts each message in its sender's inbox, and returns when a rank is lost."""
        peers = {link: peer for peer, link in self._links.items()}
        while True:
            for link in cast(list[Connection], wait(peers)):
                peer = peers[link]
                try:
                    value = pickle.loads(link.recv_bytes())
                except (EOFError, OSError):
                    return _Loss(
                        f"rank {peer} at {self._hosts[peer]} has died or cannot be reached; the cause is in that "
                        "rank's output, if any."
                    )
                except Exception as error:  # Such as an exception that cannot be rebuilt.
                    return _Loss(f"rank {peer} sent what rank {self.rank} cannot read ({error}).")
                if isinstance(value, _Loss):
                    return value
                self._inboxes[peer].put(value)


def _greeted_rank(link: socket.socket, secret: str) -> int | None:
    """Returns the rank that a new connection names, or None if it lacks the secret, as a port scanner does."""
    link.settimeout(_GREETING_SECONDS)
    with suppress(OSError, ValueError):
        given, rank = link.recv(_GREETING_BYTES).split()
        if secrets.compare_digest(given, secret.encode()):
            return int(rank)
    return None


def _kept_alive(link: socket.socket) -> socket.socket:
    """Returns the socket with TCP keep-alive on, so that a machine that has gone is noticed."""
    link.settimeout(None)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in filter(lambda name: hasattr(socket, name), _KEEPALIVE):
        link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])
    return link
