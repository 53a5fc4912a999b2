"""Captures one vector per sample and layer from a torch, Keras or ONNX network."""
