"""NannyML's estimate of the error rate without labels (CBPE). It needs nothing of layerknn.

python peer.py FILE.npz

The file holds `labels`, the model's probabilities for those `heldout` inputs, and its probabilities
for further batches. Their estimates are printed as JSON.
"""

import json
import sys

import nannyml
import numpy as np
import pandas as pd


def frame(probabilities: np.ndarray) -> pd.DataFrame:
    columns = pd.DataFrame(probabilities).add_prefix("p")
    return columns.assign(prediction=probabilities.argmax(axis=1))


def main() -> None:
    batches = dict(np.load(sys.argv[1]))
    labels, heldout = batches.pop("labels"), batches.pop("heldout")
    binary = heldout.shape[1] == 2
    estimator = nannyml.CBPE(
        metrics=["accuracy"],
        y_pred="prediction",
        y_pred_proba="p1" if binary else {x: f"p{x}" for x in range(heldout.shape[1])},
        y_true="label",
        problem_type="classification_binary" if binary else "classification_multiclass",
        chunk_number=1,
    ).fit(frame(heldout).assign(label=labels))
    results = {
        x: estimator.estimate(frame(y)).filter(period="analysis") for x, y in batches.items()
    }
    print(json.dumps({x: 1 - y.to_df()["accuracy", "value"].item() for x, y in results.items()}))


if __name__ == "__main__":
    main()
