import gc
import os

import pytest
from hypothesis import settings

# Test workers and the ranks that they start already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Collections that walked all of torch and transformers would take a tenth of the suite's time."""
    gc.freeze()


@pytest.fixture(scope="session")
def s3_server():
    from tests.object_store import s3_server

    with s3_server() as relay:
        yield relay


@pytest.fixture
def s3(s3_server):
    """The relay to an S3 server, which lists the `requests` and drops those for which `fails` is true."""
    yield s3_server
    s3_server.fails = lambda line: False


@pytest.fixture
def bucket(s3):
    from tests.object_store import new_bucket

    return new_bucket()
