"""Whether the inputs have drifted, how often the model errs, and whether the budget holds."""

from layerknn.status.result import Estimate, Status

__all__ = ["Estimate", "Status"]
