"""The errors that the user is shown. Each message names its cause, and is shown as it is."""


class NotFound(Exception):
    """The user named a suite that does not exist."""


class Unlistable(Exception):
    """A suite's tests cannot be listed."""


class Unreadable(Exception):
    """A file cannot be imported."""


class NotALog(Unreadable):
    """Nothing in a file suggests that it is, or holds, the log of a test run."""


class GpuError(Exception):
    """A GPU is missing or unusable."""


class SanitizerError(Exception):
    """The sanitizer is missing, or is not one."""


class OptionError(Exception):
    """The user gave the sanitizer an option that it cannot have."""
