import pytest
import torch
from torch import nn


@pytest.fixture(scope="session")
def splits():
    """Training, held-out and test pairs of three overlapping classes."""
    generator = torch.manual_seed(0)
    labels = torch.randint(3, (1200,), generator=generator)
    inputs = torch.randn(1200, 6, generator=generator) + 2.2 * torch.eye(3, 6)[labels]
    sizes = [300, 700, 200]
    return list(zip(inputs.split(sizes), labels.split(sizes), strict=True))


@pytest.fixture(scope="session")
def model(splits):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))
    for _ in range(80):
        model.zero_grad()
        nn.functional.cross_entropy(model(splits[0][0]), splits[0][1]).backward()
        for weight in model.parameters():
            weight.data -= 0.3 * weight.grad
    return model
