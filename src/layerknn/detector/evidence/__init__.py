"""The sources of evidence about an input's class. Each is one file with one `Source`."""
