"""The two ways in which a simulation fails."""


class InvalidInput(ValueError):
    """A file or an option is wrong. The message is one line that says where and why."""


class BrokenPlan(AssertionError):
    """A scheduler planned what no cluster could do. That is a fault of the scheduler, never of the input."""
