"""How far a few hundred labels go."""
