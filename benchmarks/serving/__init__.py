"""How many requests `layerknn serve` takes, in how much memory, and how many servers a database."""
