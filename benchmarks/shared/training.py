"""Trains the benchmarks' models, and caches them by data, architecture and seed.

python -m benchmarks.shared.training cnn:mnist:0 resnet:cifar10:1 minilm:banking77:2 --data DIR
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import layerknn as lk
from benchmarks.shared import datasets, models
from benchmarks.shared.datasets import Data


def images(pixels: np.ndarray) -> torch.Tensor:
    """uint8 images as the float tensor that the image models take."""
    return torch.from_numpy(pixels).float().div_(255)


def tokenizer() -> Any:
    """MiniLM's tokenizer."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(models.MINILM)


def batches(inputs: np.ndarray, labels: np.ndarray | None = None, size: int = 128) -> DataLoader:
    """Images, waves or texts in their order, in batches that are prepared when they are read."""
    tokenize = tokenizer() if inputs.ndim == 1 else None
    tensor = images if inputs.dtype == np.uint8 else torch.from_numpy

    def prepare(rows: list[int]) -> Any:
        targets = {} if labels is None else {"labels": torch.from_numpy(labels[rows])}
        if tokenize is None:
            return tensor(inputs[rows]), *targets.values()
        return {**tokenize(inputs[rows].tolist(), padding=True, return_tensors="pt"), **targets}

    return DataLoader(cast(Dataset, range(len(inputs))), size, collate_fn=prepare)


def by_length(inputs: np.ndarray) -> np.ndarray:
    """An order in which batches of texts need little padding. Other inputs keep theirs."""
    return np.argsort([len(sample) for sample in inputs], kind="stable")


def captured(model: nn.Module, inputs: np.ndarray) -> lk.Activations:
    """The model's default layers for `inputs`."""
    order = by_length(inputs)
    found, back = lk.capture(model, batches(inputs[order], size=32)), order.argsort()
    return lk.Activations({layer: found[layer][back] for layer in found}, found.outputs[back])


def trained(architecture: str, data: Data, seed: int) -> nn.Module:
    """A `cnn`, `resnet`, `minilm` or `audio` model trained on `data`, in evaluation mode."""
    torch.manual_seed(seed)
    model, train = _untrained(architecture, data)
    path = datasets.CACHE / "models" / f"{architecture}-{data.name}-{data.digest()}-{seed}.pt"
    if path.exists():
        model.load_state_dict(torch.load(path, weights_only=True))
    else:
        train(model.train(), data)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return model.eval()


def _untrained(architecture: str, data: Data) -> tuple[nn.Module, Callable[..., None]]:
    classes = len(data.class_names)
    if architecture == "minilm":
        from transformers import AutoModelForSequenceClassification

        names = dict(enumerate(data.class_names))
        model = AutoModelForSequenceClassification.from_pretrained(models.MINILM, id2label=names)
        return model, _train_minilm
    if architecture == "audio":
        return models.audio_cnn(classes), _train_audio
    if architecture == "resnet":
        model, train = models.small_resnet(classes), _train_resnet
    else:
        model, train = models.paper_cnn(*data.train_inputs.shape[1:3], classes), _train_cnn
    return model.to(memory_format=torch.channels_last), train


def mixed_precision() -> torch.autocast:
    """bfloat16 where the CPU has instructions for it; elsewhere it is slower than float32."""
    return torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported())


def _step(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def _train_cnn(model: nn.Module, data: Data) -> None:
    """The paper's recipe: five epochs of Adam at 0.001. The batch size, 64, is our choice."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    labels = torch.from_numpy(data.train_labels)
    for _ in range(5):
        for rows in torch.randperm(len(labels)).split(64):
            logits = model(images(data.train_inputs[rows.numpy()]))
            _step(optimizer, functional.cross_entropy(logits, labels[rows]))


def _train_audio(model: Any, data: Data, epochs: int = 12, batch: int = 32) -> None:
    """AdamW on spectrograms that are moved a little in time."""
    spectra = model.spectrogram(torch.from_numpy(data.train_inputs))
    labels, layers = torch.from_numpy(data.train_labels), model[1:]
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    steps = epochs * -(-len(labels) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(batch):
            logits = layers(spectra[rows].roll(int(torch.randint(-4, 5, ())), dims=2))
            _step(optimizer, functional.cross_entropy(logits, labels[rows]))
            schedule.step()


def _orthogonal(matrix: torch.Tensor) -> torch.Tensor:
    """`matrix` with its singular values moved close to 1, by a Newton-Schulz iteration."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


@torch.no_grad()
def _muon_step(filters: torch.Tensor, velocity: torch.Tensor, rate: float) -> None:
    """A step of Muon (Jordan and others, 2024), on filters that are kept at unit length."""
    gradient, filters.grad = filters.grad, None
    direction = gradient + 0.8 * velocity.mul_(0.8).add_(gradient)
    filters *= len(filters) ** 0.5 / filters.norm()
    filters -= rate * _orthogonal(direction.flatten(1)).view(filters.shape)


def _train_resnet(model: nn.Module, data: Data, batch: int = 250) -> None:
    """Five epochs on shifted and mirrored images, the first two at 24×24 to save time."""
    labels, sides = torch.from_numpy(data.train_labels), (24, 24, 32, 32, 32)
    velocities = {p: torch.zeros_like(p) for p in model.parameters() if p.ndim == 4}
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.ndim < 4], 0.02, fused=True)
    steps = len(sides) * -(-len(labels) // batch)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    mirrored = torch.rand(len(labels)) < 0.5
    for epoch, side in enumerate(sides):
        mirrored = ~mirrored
        for rows in torch.randperm(len(labels)).split(batch):
            x = functional.pad(images(data.train_inputs[rows.numpy()]), (2,) * 4, mode="reflect")
            top, left = torch.randint(5, (2,)).tolist()
            x = x[:, :, top : top + 32, left : left + 32]
            x = functional.interpolate(x, side, mode="bilinear")
            x = torch.where(mirrored[rows, None, None, None], x.flip(3), x)
            with mixed_precision():
                logits = model(x.contiguous(memory_format=torch.channels_last))
            loss = functional.cross_entropy(logits.float(), labels[rows])
            _step(optimizer, loss)
            for filters, velocity in velocities.items():
                _muon_step(filters, velocity, 4.5 * optimizer.param_groups[0]["lr"])
            schedule.step()
        print(f"{time.strftime('%X')} epoch {epoch + 1}: loss {loss.item():.3f}", file=sys.stderr)


def _train_minilm(model: Any, data: Data) -> None:
    tokenize, labels = tokenizer(), torch.from_numpy(data.train_labels)

    def loss(rows: torch.Tensor) -> torch.Tensor:
        texts = data.train_inputs[rows.numpy()].tolist()
        logits = model(**tokenize(texts, padding=True, return_tensors="pt")).logits
        return functional.cross_entropy(logits.float(), labels[rows])

    fine_tune(model, data.train_inputs.tolist(), loss, batch=32)


def fine_tune(
    model: Any,
    texts: Sequence[str],
    loss_of: Callable[[torch.Tensor], torch.Tensor],
    batch: int,
    epochs: int = 4,
) -> None:
    """AdamW on all of a MiniLM but its word embeddings, in batches of texts of like length.

    `loss_of` gets the positions of a batch among the `texts`.
    """
    lengths = torch.tensor([len(ids) for ids in tokenizer()(texts).input_ids])
    model.get_input_embeddings().requires_grad_(False)
    groups = [{"params": model.base_model.parameters()}, {"params": model.classifier.parameters()}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    steps = epochs * -(-len(texts) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [2e-4, 3e-3], steps, pct_start=0.1, anneal_strategy="linear"
    )
    for epoch in range(epochs):
        similar = (lengths + 3 * torch.rand(len(lengths))).argsort().split(batch)
        for position in torch.randperm(len(similar)):
            with mixed_precision():
                loss = loss_of(similar[position])
            _step(optimizer, loss)
            schedule.step()
        print(f"{time.strftime('%X')} epoch {epoch + 1}: loss {loss.item():.3f}", file=sys.stderr)


@torch.inference_mode()
def predict(model: nn.Module, inputs: np.ndarray) -> torch.Tensor:
    """The logits for images or texts, (n, classes)."""
    loader = batches(inputs, size=64)
    return torch.cat([model(**b).logits if isinstance(b, dict) else model(b[0]) for b in loader])


def accuracy(model: nn.Module, data: Data) -> float:
    """The share of the test set that `model` gets right."""
    return float((predict(model, data.test_inputs).argmax(1).numpy() == data.test_labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="ARCHITECTURE:DATA:SEED")
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    for spec in arguments.models:
        architecture, name, seed = spec.split(":")
        data = datasets.load(name, arguments.data)
        model = trained(architecture, data, int(seed))
        print(f"{time.strftime('%X')} {spec}: accuracy {accuracy(model, data):.2%}", flush=True)


if __name__ == "__main__":
    main()
