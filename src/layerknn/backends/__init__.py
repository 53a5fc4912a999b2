"""Where a search runs: on this machine within a memory budget, on a device or on a cluster."""
