"""The review app: a local web server on a run folder and its journal. It needs no model."""

from layerknn.app.serving import serve

__all__ = ["serve"]
