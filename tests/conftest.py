import gc
import os

from hypothesis import settings

# Test workers and the ranks that they start already fill the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Collections that walked all of torch and transformers would take a tenth of the suite's time."""
    gc.freeze()
