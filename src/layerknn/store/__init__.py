"""The repository on disk: a manifest, immutable shards, atomic commits and derived data."""
