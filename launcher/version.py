"""The version of launch-server."""

__version__ = "0.2.0"
