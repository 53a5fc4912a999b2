"""The model of the stored run. Its weights are multiples of 1/16, so every machine sums alike."""

import torch
from torch import nn


def make():
    model = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 6), nn.ReLU(), nn.Linear(6, 3)
    )
    for number, weight in enumerate(model.parameters()):
        steps = (torch.arange(weight.numel()) + number) ** 3 % 13 - 5
        weight.data = steps.view_as(weight) / 16
    return model.eval()
