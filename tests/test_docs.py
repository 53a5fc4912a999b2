"""Runs the Python examples of each page from top to bottom, and follows its links."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import layerknn as lk

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
}


@pytest.fixture(scope="module")
def given():
    """The names that the examples take for granted."""
    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images = torch.tensor(digits.images / 16, dtype=torch.float32)[:, None]
    parts = [(images[r], torch.tensor(digits.target)[r]) for r in order.tensor_split([900, 1500])]
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(288, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(parts[0][0]), parts[0][1]).backward()
        optimizer.step()
    data = dict(zip(["train_data", "heldout_data", "test_data"], parts, strict=True))
    return {
        "lk": lk,
        "np": np,
        "torch": torch,
        "model": model.eval(),
        "inputs": parts[2][0],
        **data,
    }


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_examples_run(page, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(given)
    for block in re.findall(r"^```python\n(.*?)^```", PAGES[page], re.MULTILINE | re.DOTALL):
        exec(compile(block, page, "exec"), names)


def test_links_lead_somewhere():
    broken = [
        (page, target)
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)
        if not ((ROOT / page).parent / target).exists()
    ]
    assert not broken
