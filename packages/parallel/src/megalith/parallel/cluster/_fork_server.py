"""Sets up the process that ranks fork from. Only that process may import this."""

import gc
import os
import signal

_SERVER = os.getpid()


def _freeze() -> None:
    """Freezes the fork server's objects, which each rank's garbage collector would otherwise walk, and so copy."""
    if os.getpid() == _SERVER:
        gc.freeze()


def _restore_sigterm() -> None:
    if os.getppid() == _SERVER:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


# Schedulers signal every process of a job. If the server died, the ranks would seem to have, and not get to save.
# It ends anyway when the launcher does.
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os.register_at_fork(before=_freeze, after_in_child=_restore_sigterm)
