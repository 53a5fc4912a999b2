"""Tables in files: a header and numbered rows, with each cell as it was typed."""
