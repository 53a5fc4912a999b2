"""What status reports when the inputs change, and how often it is right."""
