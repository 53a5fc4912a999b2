"""One object for the whole job: build, fit and assess."""

from layerknn.monitor.facade import Monitor

__all__ = ["Monitor"]
