"""A run on made-up 32×32 colour images in 100 classes, with six layers of 64 values."""

import warnings
from pathlib import Path

import torch
from torch import nn

import layerknn as lk

CLASSES, TRAINING = 100, 10_000


def images(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class has a coarse pattern of its own, under noise."""
    patterns = torch.rand(CLASSES, 3, 4, 4, generator=torch.manual_seed(0))
    labels = torch.randint(CLASSES, (count,), generator=torch.manual_seed(seed))
    coarse = patterns[labels] + 0.3 * torch.randn(count, 3, 4, 4)
    return nn.functional.interpolate(coarse, 32, mode="bilinear").clamp(0, 1), labels


def fitted(run: Path) -> lk.Monitor:
    """The model is untrained, so nearly every input is doubtful."""
    torch.manual_seed(0)
    hidden = [nn.Sequential(nn.Linear(width, 64), nn.Tanh()) for width in (48, 64, 64, 64, 64, 64)]
    model = nn.Sequential(nn.AvgPool2d(8), nn.Flatten(), *hidden, nn.Linear(64, CLASSES)).eval()
    if run.exists():
        return lk.Monitor.open(run, model)
    layers = [str(index) for index in range(2, 8)]
    with warnings.catch_warnings(action="ignore"):  # Of the model's accuracy.
        return lk.Monitor.build(model, images(TRAINING, 1), run, layers).fit(images(500, 2))
