"""Tasks in worker processes on this machine."""

from flox.backends.local.backend import LocalBackend

__all__ = ["LocalBackend"]
