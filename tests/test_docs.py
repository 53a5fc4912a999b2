"""Runs the Python examples of each page from top to bottom, and follows its links."""

import ast
import doctest
import inspect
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
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
PROMISE = re.compile(
    r"""print\((.*)\)  # ((?:about|under|over) [\d.]*\d|True|False|None|[\d.]*\d|"[^"]*"|\[.*\])"""
    r"(?:[:,] .*)?$",
    re.MULTILINE,
)
WITH_EXAMPLES = ["Monitor", "Repository", "Detector", "capture", "audit_labels", "find_duplicates"]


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


def promised(found, comment):
    """Holds a printed value to its comment: a literal, or `about`, `under` or `over` a number."""
    word, _, number = comment.partition(" ")
    if word == "about":
        assert found == pytest.approx(float(number), rel=0.2, abs=0.05)
    elif word in ("under", "over"):
        assert found < float(number) if word == "under" else found > float(number)
    else:
        assert np.array_equal(found, ast.literal_eval(comment)), found


def run(page, text, names):
    for block in re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        checked = PROMISE.sub(lambda line: f"promised({line[1]}, {line[2]!r})", block)
        exec(compile(checked, page, "exec"), names)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if "```python" in text])
def test_examples_run_and_print_what_their_comments_say(page, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(page, PAGES[page], given | {"promised": promised})


@pytest.mark.parametrize("comment", ["2", "about 0.5: a half", "under 1", "over 1", '"one"', "[1]"])
def test_a_broken_promise_is_noticed(comment):
    with pytest.raises(AssertionError):
        run("page", f"```python\nprint(1)  # {comment}\n```", {"promised": promised})


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    """A method's example goes on from that of its class, and from those above it."""
    monkeypatch.chdir(tmp_path)
    value = getattr(lk, name)
    members = [getattr(value, member) for member in vars(value) if not member.startswith("_")]
    text = "\n\n".join(inspect.getdoc(x) or "" for x in [value, *members])
    examples = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted
    assert not result.failed


def test_links_lead_somewhere():
    broken = [
        (page, target)
        for page, text in PAGES.items()
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)
        if not ((ROOT / page).parent / target).exists()
    ]
    assert not broken
