"""A JAX model through plain arrays, which is the way for any framework without an adapter.

Run: python examples/jax_arrays.py RUN_FOLDER
"""

import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

import layerknn as lk

WIDTHS = (64, 48, 24, 10)
Weights = list[tuple[jax.Array, jax.Array]]


@jax.jit
def forward(weights: Weights, x: jax.Array) -> list[jax.Array]:
    """Every layer's output, with the logits last."""
    layers = []
    for matrix, bias in weights[:-1]:
        x = jax.nn.relu(x @ matrix + bias)
        layers.append(x)
    matrix, bias = weights[-1]
    return [*layers, x @ matrix + bias]


def activations(weights: Weights, x: np.ndarray) -> dict[str, jax.Array]:
    """Names the layers outside `jit`, which would sort the keys and lose the execution order."""
    return dict(zip(("first", "second", "logits"), forward(weights, x), strict=True))


def train(x: np.ndarray, labels: np.ndarray) -> Weights:
    """Gradient descent on the cross-entropy."""

    def loss(weights: Weights) -> jax.Array:
        return -jax.nn.log_softmax(forward(weights, x)[-1])[jnp.arange(len(x)), labels].mean()

    def step(_: int, weights: Weights) -> Weights:
        return jax.tree.map(lambda w, slope: w - 0.2 * slope, weights, jax.grad(loss)(weights))

    random = np.random.default_rng(0)
    start = [(random.normal(0, (2 / a) ** 0.5, (a, b)), np.zeros(b)) for a, b in pairwise(WIDTHS)]
    return jax.lax.fori_loop(0, 400, step, start)


def main(folder: str) -> None:
    images, labels = load_digits(return_X_y=True)
    images = images / 16
    order = np.random.default_rng(0).permutation(len(labels))
    training, heldout, test = np.split(order, 3)
    weights = train(images[training], labels[training])

    repository = lk.Repository.create(folder)
    repository.add(activations(weights, images[training]), labels[training], ids=training)

    acts = activations(weights, images[heldout])
    detector = lk.Detector.fit(repository.search(acts), acts["logits"], labels[heldout])

    acts = activations(weights, images[test])
    result = detector.assess(repository.search(acts), acts["logits"])

    wrong = result.prediction != labels[test]
    print(f"{wrong.sum()} errors in {len(wrong)} predictions")
    print(f"AUROC of softmax: {roc_auc_score(wrong, -result.confidence):.3f}")
    print(f"AUROC of layerknn: {roc_auc_score(wrong, result.error_probability):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
