"""Turns a model and its inputs into one vector per sample and layer."""

from layerknn.capturing.capturer import Capturer, capture, list_layers

__all__ = ["Capturer", "capture", "list_layers"]
