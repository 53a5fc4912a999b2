"""What a browser or a notebook shows: the report, the status page and the review app."""
