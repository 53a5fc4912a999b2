"""Any classifier, with its encoder and views, as one function from batches to activations."""

from layerknn.classifiers.answers import Answers
from layerknn.classifiers.classifier import Classifier
from layerknn.classifiers.label_words import LabelWords

__all__ = ["Answers", "Classifier", "LabelWords"]
