"""Pretrained networks, frozen: as classifiers with a new head, and as encoders."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from torch import nn
from torch.nn import functional

import layerknn as lk
from benchmarks.shared import training

SIDE = 112
IMAGE_MODELS = {"resnet18": "resnet18.a1_in1k", "dinov2": "facebook/dinov2-small"}
TEXT_MODELS = {
    "minilm6": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm12": "sentence-transformers/all-MiniLM-L12-v2",
}
MODELS = IMAGE_MODELS | TEXT_MODELS
_BATCH = 32


class Frozen(nn.Module):
    """A backbone's pooled vector, and a linear head that stands in for the one to be fitted."""

    def __init__(self, backbone: nn.Module, pool: Callable[..., torch.Tensor], width: int) -> None:
        super().__init__()
        self.backbone, self._pool, self.head = backbone, pool, nn.Linear(width, 10)

    def forward(self, *images: torch.Tensor, **tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self._pool(self.backbone(*images, **tokens), **tokens))


def _mean_token(found: Any, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
    weights = attention_mask / attention_mask.sum(dim=1, keepdim=True)
    return (found.last_hidden_state * weights[:, :, None]).sum(dim=1)


def frozen(name: str) -> Frozen:
    """One of `MODELS`, in evaluation mode."""
    if name == "resnet18":
        import timm

        backbone = timm.create_model(MODELS[name], pretrained=True, num_classes=0)
        return Frozen(backbone, lambda found: found, 512).eval()
    from transformers import AutoModel

    if name in TEXT_MODELS:
        backbone = AutoModel.from_pretrained(MODELS[name], add_pooling_layer=False)
        return Frozen(backbone, _mean_token, 384).eval()
    return Frozen(AutoModel.from_pretrained(MODELS[name]), lambda x: x.pooler_output, 384).eval()


def enlarged(pixels: np.ndarray, side: int) -> Iterator[torch.Tensor]:
    """uint8 images as the batches that the image models take."""
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    for (images,) in training.batches(pixels, size=_BATCH):
        yield functional.interpolate((images - mean) / spread, side, mode="bicubic")


def layers(name: str, inputs: np.ndarray, side: int = SIDE) -> dict[str, np.ndarray]:
    """The default layers of the classifier, up to the pooled vector that its head reads.

    Images are enlarged to `side` pixels.
    """
    model = frozen(name)
    if name in IMAGE_MODELS:
        found = lk.capture(model, enlarged(inputs, side))
    else:
        found = training.captured(model, inputs)
    *kept, _ = found
    logits = model.head(torch.from_numpy(found[kept[-1]])).detach()
    np.testing.assert_allclose(logits, found.outputs, atol=1e-3)
    return {layer: found[layer] for layer in kept}


def with_head(
    train: dict[str, np.ndarray], labels: np.ndarray
) -> Callable[[dict[str, np.ndarray]], lk.Activations]:
    """Fits a logistic regression on the last layer, and adds its logits to any inputs' layers."""
    last = list(train)[-1]
    mean, spread = train[last].mean(axis=0), train[last].std(axis=0).mean()
    penalties = {"C": [0.003, 0.03, 0.3]}
    head = GridSearchCV(LogisticRegression(max_iter=300), penalties, scoring="neg_log_loss", cv=3)
    head.fit((train[last] - mean) / spread, labels)

    def activations(found: dict[str, np.ndarray]) -> lk.Activations:
        logits = head.decision_function((found[last] - mean) / spread).astype(np.float32)
        return lk.Activations(found | {"head": logits}, logits)

    return activations
