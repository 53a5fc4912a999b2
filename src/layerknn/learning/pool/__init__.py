"""Labels a finite pool: people answer a part, and the rest is proved to be within a budget."""
