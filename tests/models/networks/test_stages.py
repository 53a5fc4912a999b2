import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import layerknn as lk
from benchmarks.shared.models import paper_cnn, small_resnet
from layerknn.models.layer_list import list_layers
from layerknn.models.networks.frameworks import adapt

IMAGES = torch.rand(4, 1, 28, 28, generator=torch.manual_seed(0))


def parts():
    first = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(32, 64, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    head = [nn.Flatten(), nn.Linear(1600, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10)]
    return first, second, head


class Attributes(nn.Module):
    def __init__(self, relu, pool):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.fc1, self.fc2 = nn.Linear(1600, 64), nn.Linear(64, 10)
        self.relu, self.pool = relu, pool

    def forward(self, x):
        x = self.pool(self.relu(self.conv1(x)))
        x = self.pool(self.relu(self.conv2(x)))
        return self.fc2(self.relu(self.fc1(x.flatten(1))))


A, B, HEAD = parts()
S = nn.Sequential


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (paper_cnn(1, 28, 10), "conv1 pool1 conv2 pool2 fc output"),
        (S(*A, *B, *HEAD), "1 2 4 5 8 10"),
        (S(*A, *B, *HEAD, nn.Softmax(1)), "1 2 4 5 8 11"),
        (S(S(*A, *B), S(*HEAD)), "0.1 0.2 0.4 0.5 1.2 1.4"),
        (S(S(*A), S(*B), S(*HEAD)), "0.1 0.2 1.1 1.2 2.2 2.4"),
        (S(S(*A, *B, HEAD[0]), *HEAD[1:]), "0.1 0.2 0.4 0.5 2 4"),
        (Attributes(F.relu, nn.MaxPool2d(2)), "conv1 pool conv2 pool#2 fc1 fc2"),
        (Attributes(nn.ReLU(), nn.MaxPool2d(2)), "relu pool relu#2 pool#2 relu#3 fc2"),
        (
            Attributes(F.relu, lambda x: F.max_pool2d(x, 2)),
            "conv1 conv2:input conv2 fc1:input fc1 fc2",
        ),
    ],
)
def test_the_papers_cnn_has_six_layers_however_it_is_written(model, names):
    acts = lk.capture(model, IMAGES, pool="flatten")
    assert list(acts) == names.split()
    assert [array.shape[1] for array in acts.values()] == [21632, 5408, 7744, 1600, 64, 10]
    np.testing.assert_array_equal(acts[names.split()[-1]], acts.outputs)


def test_a_residual_block_is_one_stage():
    acts = lk.capture(small_resnet(10), torch.rand(2, 3, 32, 32))
    assert list(acts) == ["stem", "conv1", "conv2", "block1", "conv3", "block2", "pool", "output"]


def test_a_deep_model_is_thinned_and_keeps_its_end():
    model = S(*(m for _ in range(30) for m in (nn.Linear(6, 6), nn.ReLU())), nn.Linear(6, 3))
    names = list(lk.capture(model, torch.rand(2, 6)))
    assert len(names) == 12
    assert [names[0], *names[-2:]] == ["1", "59", "60"]


def test_a_model_without_layers_gives_its_output():
    assert list(lk.capture(nn.Linear(3, 2), torch.rand(4, 3))) == [":output"]


def test_named_layers_come_in_execution_order():
    acts = lk.capture(paper_cnn(1, 28, 10), IMAGES, ["output", "conv2.0", "pool1"])
    assert list(acts) == ["pool1", "conv2.0", "output"]


def test_a_misspelt_name_gets_the_closest():
    with pytest.raises(lk.Error, match=r'no layer "pol2".*are "pool2"'):
        lk.capture(paper_cnn(1, 28, 10), IMAGES, ["pol2"])


@pytest.mark.parametrize("options", [{"layers": []}, {"layers": [1]}, {"pool": "max"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        lk.capture(paper_cnn(1, 28, 10), IMAGES, **options)


def test_the_list_of_layers():
    listed = {layer.name: layer for layer in list_layers(adapt(paper_cnn(1, 28, 10)), IMAGES)}
    assert sum(layer.default for layer in listed.values()) == 6
    assert not listed["conv1.0"].default
    assert (listed["conv2"].shape, listed["conv2"].bytes_per_sample) == ((64, 11, 11), 4096)
