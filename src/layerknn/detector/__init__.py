"""From observations to verdicts: the evidence, a scorer, and a policy with its proofs."""
