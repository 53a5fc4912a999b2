"""`layerknn serve`: a monitor over HTTP, with metrics, webhooks and a schedule for `learn`."""
