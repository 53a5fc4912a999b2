"""Does the detector beat softmax on this model? Metrics, baselines and intervals."""
