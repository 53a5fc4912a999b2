"""Whether the inputs have drifted, how often the model errs, and whether the budget holds."""
