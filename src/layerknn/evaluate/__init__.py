"""Does the detector beat softmax on this model? Metrics, baselines and intervals."""

from layerknn.evaluate.comparison import evaluate, observe_and_evaluate
from layerknn.evaluate.mahalanobis import mahalanobis_layer

__all__ = ["evaluate", "mahalanobis_layer", "observe_and_evaluate"]
