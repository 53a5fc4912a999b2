"""The review app with a long queue."""
