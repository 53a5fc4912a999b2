"""The benchmarks' networks. Image models take float inputs between 0 and 1."""

from collections import OrderedDict

import torch
from torch import nn

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def paper_cnn(channels: int, side: int, classes: int) -> nn.Sequential:
    """The paper's network, with unpadded 3×3 convolutions. It returns logits."""
    last_side = ((side - 2) // 2 - 2) // 2
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Sequential(nn.Conv2d(channels, 32, 3), nn.ReLU()),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU()),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            fc=nn.Sequential(nn.Linear(64 * last_side**2, 64), nn.ReLU()),
            output=nn.Linear(64, classes),
        )
    )


def _convolution(before: int, after: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1, bias=False),
        *([nn.MaxPool2d(2)] if pool else []),
        nn.BatchNorm2d(after),
        nn.ReLU(inplace=True),
    )


class Residual(nn.Module):
    """Two convolutions beside a skip connection."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_convolution(width, width), _convolution(width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


def small_resnet(classes: int) -> nn.Sequential:
    """A nine-layer residual network for 32×32 colour images, small enough to train on a CPU."""
    return nn.Sequential(
        OrderedDict(
            stem=_convolution(3, 32, pool=True),
            conv1=_convolution(32, 64),
            conv2=_convolution(64, 96, pool=True),
            block1=Residual(96),
            conv3=_convolution(96, 160, pool=True),
            block2=Residual(160),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            output=nn.Linear(160, classes),
        )
    )


class Spectrogram(nn.Module):
    """The log power of 129 frequencies over time, whatever the loudness."""

    def forward(self, waves: torch.Tensor) -> torch.Tensor:
        waves = waves / waves.abs().amax(dim=1, keepdim=True).clamp(min=1e-6)
        spectrum = torch.stft(waves, 256, 128, window=torch.hann_window(256), return_complex=True)
        return torch.log1p(100 * spectrum.abs().square()) / 4


def audio_cnn(classes: int) -> nn.Sequential:
    """Three convolutions over time, for waves of shape (n, samples) at 8 kHz."""

    def stage(before: int, after: int) -> nn.Sequential:
        convolution = nn.Conv1d(before, after, 5, stride=2, padding=2, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm1d(after), nn.ReLU())

    return nn.Sequential(
        OrderedDict(
            spectrogram=Spectrogram(),
            conv1=stage(129, 64),
            conv2=stage(64, 64),
            conv3=stage(64, 96),
            pool=nn.AdaptiveAvgPool1d(1),
            flatten=nn.Flatten(),
            output=nn.Linear(96, classes),
        )
    )
