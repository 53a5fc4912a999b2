"""Search and building on a Dask cluster. Dask does the scheduling, transport and retries."""

from layerknn.backends.cluster.tasks import connected

__all__ = ["connected"]
