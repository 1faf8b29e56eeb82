"""The ways a worker ends other than by finishing. None exits 0, so none can pass for success."""

STOPPED = 143
"""The exit code after a stop signal, once the checkpoint is written."""

LEFT = 75
"""The exit code of a worker that a live resize let go, or never took in."""


class RotaError(RuntimeError):
    """A setting, model or checkpoint that would give a wrong result or lose training."""
