"""The size of a report on CIFAR-10's 10,000 test images, and how soon Chromium shows it.

python -m benchmarks.speed.report --data DATA --out DIR

The run folder and the report stay in DIR, so a second call only measures.
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import layerknn as lk
from benchmarks.shared import datasets, markdown

HELD_OUT = 2_000
REPEATS = 5
# Resolves once what the page's script has made is on the screen.
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write(path: Path, folder: Path | None) -> None:
    """The detector is fitted on some of the same images, which changes neither size nor speed."""
    from benchmarks.shared import training

    data, run = datasets.load("cifar10", folder), path.with_name("run")
    model = training.trained("cnn", data, 0)
    if not run.exists():
        train = training.batches(data.train_inputs, data.train_labels)
        rows = np.random.default_rng(0).permutation(len(data.test_labels))[:HELD_OUT]
        heldout = training.batches(data.test_inputs[rows], data.test_labels[rows])
        monitor = lk.Monitor.build(model, train, run, class_names=data.class_names)
        monitor.fit(heldout, max_risk=0.05, coverage=0.95)
    start = time.process_time()
    lk.Monitor.open(run, model).report(training.batches(data.test_inputs, data.test_labels), path)
    print(f"Writing took {time.process_time() - start:.0f} s of processor time.\n")


def opening_seconds(browser: Browser, address: str) -> float:
    """From the request to the first complete frame, in a new tab with an empty cache."""
    with browser.new_page(viewport={"width": 1366, "height": 768}) as page:
        start = time.perf_counter()
        page.goto(address)
        page.evaluate(PAINTED)
        return time.perf_counter() - start


def measure(path: Path) -> str:
    """A table of each view's opening time, beside that of an empty page."""
    empty = path.with_name("empty.html")
    empty.write_text("<!doctype html><p>Empty")
    pages = {"empty page": empty.as_uri()}
    pages |= {view: f"{path.as_uri()}#{view}" for view in ("overview", "review", "audit")}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [[opening_seconds(browser, x) for x in pages.values()] for _ in range(REPEATS)]
        version = browser.version
    rows = [
        (name, f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}")
        for name, seconds in zip(pages, zip(*rounds, strict=True), strict=True)
    ]
    table = markdown.table(["Opened at", "Median, s", "Slowest, s"], rows)
    return f"{path.stat().st_size / 1e6:.1f} MB, Chromium {version}\n\n{table}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    datasets.add_data_option(parser)
    arguments = parser.parse_args()
    path = arguments.out.resolve() / "report.html"
    if not path.exists():
        write(path, arguments.data)
    print(measure(path))


if __name__ == "__main__":
    main()
