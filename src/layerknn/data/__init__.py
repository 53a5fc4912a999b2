"""Arrays, loaders and files as a stream of batches, and the previews of their samples."""
