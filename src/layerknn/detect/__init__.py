"""From a neighbour table and the model's outputs to scores and decisions."""

from layerknn.detect.assessment import Assessment
from layerknn.detect.audit import audit_labels
from layerknn.detect.detector import Detector

__all__ = ["Assessment", "Detector", "audit_labels"]
