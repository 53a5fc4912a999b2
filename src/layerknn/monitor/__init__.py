"""A run with its model: builds it, fits it, and takes inputs through to verdicts."""
