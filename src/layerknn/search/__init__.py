"""The search of one snapshot of the store: on this machine, on a device or on a cluster."""
