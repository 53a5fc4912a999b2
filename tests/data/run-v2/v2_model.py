"""The stored run's model and encoder. Weights are multiples of 1/8, so every machine sums alike."""

import numpy as np
import torch
from torch import nn

# Each class is bright in one row of a 3×4 image.
PATTERNS = np.eye(3).repeat(4, axis=1)


def make():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 5), nn.ReLU(), nn.Linear(5, 3))
    hidden = np.vstack([PATTERNS, np.arange(24).reshape(2, 12) ** 3 % 13 / 8 - 0.5])
    output = np.hstack([np.eye(3), np.arange(6).reshape(3, 2) ** 2 % 7 / 8])
    for layer, weight in ((model[1], hidden), (model[3], output)):
        layer.weight.data, layer.bias.data = torch.tensor(weight).float(), torch.zeros(len(weight))
    return model.eval()


def encode(images):
    return np.asarray(images)[:, 0].mean(axis=2)
