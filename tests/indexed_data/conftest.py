from unittest.mock import patch

import pytest


@pytest.fixture(autouse=True, scope="module")
def without_fsync():
    """These tests write thousands of files, and waiting for the disk would take most of their time."""
    with patch("os.fsync", lambda descriptor: None):
        yield
