"""The size of a report on 10,000 made-up images, and how soon Chromium shows it.

python -m benchmarks.review.large_report --out DIR

The run folder and the report stay in DIR, so a second call only measures.
"""

import argparse
import shutil
import statistics
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from benchmarks.review.made_up import fitted, images
from benchmarks.shared import markdown

PREDICTIONS = 10_000
REPEATS = 5
# Resolves once what the page's script has made is on the screen.
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write(path: Path) -> None:
    monitor, data = fitted(path.with_name("run")), images(PREDICTIONS, 4)
    start = time.process_time()
    monitor.report(data, path)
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
    arguments = parser.parse_args()
    path = arguments.out.resolve() / "report.html"
    if not path.exists():
        write(path)
    print(measure(path))


if __name__ == "__main__":
    main()
