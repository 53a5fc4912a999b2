"""Any model, with its encoder and views, as one function from a batch to activations."""
