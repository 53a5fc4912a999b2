"""The review app: a local web server on a run. It needs no model."""
