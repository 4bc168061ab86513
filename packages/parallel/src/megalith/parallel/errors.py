"""The errors that this package raises."""


class RankError(RuntimeError):
    """Says that a rank crashed or was killed. The message holds its traceback, if it left one."""


class PeerError(RuntimeError):
    """Says that another rank has died or stalled. This rank's traceback is not worth showing."""

    is_user_error = True


class ClusterError(RuntimeError):
    """Says that the machines, their launcher or their network are not set up for the job."""

    is_user_error = True


class CheckpointError(RuntimeError):
    """Says that tensors could not be written or read."""

    is_user_error = True
