"""From observations to scores and decisions."""

from layerknn.detect.assessment import Assessment
from layerknn.detect.detector import Detector

__all__ = ["Assessment", "Detector"]
