"""Failures that we expect, and report as one message with no traceback."""


class LaunchError(Exception):
    """The server could not start or go on. The message gives the cause and the remedy."""


class UsageError(LaunchError):
    """A setting is unknown, out of range or at odds with another."""


class UnavailableError(Exception):
    """The server cannot take this request now; another replica, or a later try, may."""
