"""How fast the review app answers with a long queue, and how much memory its server takes.

python -m benchmarks.review.long_queue --out DIR [--items 1000 100000]

Each journal has that many open items, and as many answers of three reviewers, each about a made-up
text of 30 words. A longer queue repeats the same made-up images. The run and the journals stay in
DIR, so a second call only measures.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

import layerknn as lk
from benchmarks.review.made_up import CLASSES, fitted, images
from benchmarks.shared import markdown
from layerknn.journal import answers, recorder
from layerknn.journal.journal import Journal
from layerknn.journal.queue import draw_seconds
from layerknn.web.hosting import SECOND_ANSWERS

DISTINCT = 1_000
OPENINGS, ANSWERS = 10, 100
WORDS, VOCABULARY = 30, 5_000
REVIEWERS = ("Test", "Ada", "Bo")
# A word that no answer has makes the search read them all.
SEARCHES = ("nowhere", "w17", "w17 w4000", "#999", "nothing at all")
# The page takes no key for a moment after it has shown an item.
READY = """async () => {
  while (document.body.dataset.keys !== "ready") await new Promise((done) => setTimeout(done, 20));
}"""
# Types into the history's search. Gives the milliseconds until the result is drawn.
SEARCH = """async (text) => {
  const arrived = new Promise((done) => {
    const watch = new PerformanceObserver((list) => list.getEntries().forEach((request) => {
      if (request.name.endsWith("/history")) done(), watch.disconnect();
    }));
    watch.observe({type: "resource"});
  });
  const [start, search] = [performance.now(), document.getElementById("history-search")];
  search.value = text;
  search.dispatchEvent(new Event("input", {bubbles: true}));
  await arrived;
  for (const _ of [1, 2])
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""
# Resolves with the milliseconds since the page was asked for, once an item is on the screen.
FIRST_ITEM = """window.firstItem = new Promise((done) => new MutationObserver(() =>
  document.querySelector(".choose") &&
  requestAnimationFrame(() => setTimeout(() => done(performance.now())))
).observe(document, {childList: true, subtree: true}))"""
FIRST_ARRIVED = "performance.getEntriesByType('resource')[0].responseEnd"
# Presses Enter. Gives the milliseconds until the next item is drawn, and until the answer is saved
# and the item that replaces it in the tab's hand has arrived.
ANSWER = """async () => {
  const arrived = new Promise((done) => {
    const watch = new PerformanceObserver((list) => list.getEntries().forEach((request) => {
      if (request.name.endsWith("/next")) done(request.responseEnd), watch.disconnect();
    }));
    watch.observe({type: "resource"});
  });
  const [start, heading] = [performance.now(), () => document.querySelector(".heading h2")];
  const before = heading();
  document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "Enter", bubbles: true}));
  do await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  while (!heading() || heading() === before);
  return [performance.now() - start, (await arrived) - start];
}"""


def fill(monitor: lk.Monitor, path: Path, items: int) -> None:
    """Records only doubtful inputs, so that each becomes an item, and answers the first half."""
    pipeline, detector = monitor._pipeline(monitor._state), monitor.detector
    wanted = pipeline.options_for({}, layers=monitor.repository.layers, inputs=True)
    block = next(pipeline.observe(images(DISTINCT, 3)[0], wanted))
    result, journal = detector._assess(block.observation), Journal.of(monitor.repository, path)
    journal.set_limit(10**10)
    doubtful = np.flatnonzero(result.error_probability > 0.5)
    originals = block.originals(pipeline.previewer, doubtful.tolist(), ())
    random = np.random.default_rng(0)
    for start in range(0, 2 * items, len(doubtful)):
        rows = doubtful[: 2 * items - start]
        verdicts = recorder.draw(result[rows], 0.03)
        texts = random.integers(VOCABULARY, size=(len(rows), WORDS)).tolist()
        samples = [
            replace(x, source=" ".join(f"w{word}" for word in text))
            for x, text in zip(originals, texts, strict=False)
        ]
        recorder.record(journal, detector, block.observation[rows], result[rows], verdicts, samples)
    with journal.database.writing() as connection:
        translation = journal.translation(connection, writing=True)
        for number in range(1, items + 1):
            name, labels = REVIEWERS[number % len(REVIEWERS)], {number: number % CLASSES}
            answers.store(connection, translation, str(number), name, answers.BLIND, labels)
        draw_seconds(connection, range(1, items + 1), SECOND_ANSWERS)


def answered(page: Page) -> list[float]:
    page.evaluate(READY)
    return page.evaluate(ANSWER)


def waited(page: Page, key: str, selector: str) -> float:
    """The milliseconds from a key to the dialog that it opens."""
    page.evaluate(READY)
    start = time.perf_counter()
    page.keyboard.press(key)
    page.wait_for_function("(x) => document.querySelector(x)", arg=selector)
    taken = 1000 * (time.perf_counter() - start)
    page.keyboard.press("Escape")
    page.wait_for_selector("dialog", state="detached")
    return taken


def measure(browser: Browser, run: Path, journal: Path) -> list[str]:
    """Each figure as its median and, in brackets, its worst."""
    command = [sys.executable, "-c", "from layerknn.cli import main; main()", "review", str(run)]
    options = ["--journal", str(journal), "--port", "0", "--no-browser"]
    with subprocess.Popen(command + options, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stdout if line.startswith("http")).strip()
            time.sleep(1)
            context = browser.new_context(viewport={"width": 1280, "height": 720})
            context.add_init_script(f"localStorage['layerknn reviewer'] = 'Test'; {FIRST_ITEM}")
            page, openings, fetched = context.new_page(), [], []
            page.goto("data:text/html,<button>The browser has started</button>")
            page.screenshot()
            for _ in range(OPENINGS):
                page.goto("about:blank")
                page.goto(address)
                openings.append(page.evaluate("firstItem"))
                fetched.append(page.evaluate(FIRST_ARRIVED))
            shown, arrived = zip(*(answered(page) for _ in range(ANSWERS)), strict=True)
            process = psutil.Process(server.pid)
            memory = process.memory_info().rss
            similar = [waited(page, "g", ".member") for _ in range(OPENINGS)]
            page.evaluate("location.hash = 'history'")
            page.wait_for_selector(".case")
            with page.expect_response("**/api/history") as everybody:
                page.select_option("#history-by", label="Anybody")
            everybody.value.finished()
            searched = [page.evaluate(SEARCH, text) for text in SEARCHES * 4]
            start = time.perf_counter()
            page.evaluate("location.hash = 'status'")
            page.wait_for_selector("#status-view section")
            status = (
                f"{time.perf_counter() - start:.1f} s, {process.memory_info().rss / 1e6:.0f} MB"
            )
            context.close()
        finally:
            server.terminate()
    times = [
        f"{statistics.median(x):.0f} ({max(x):.0f})"
        for x in (fetched, openings, shown, arrived, similar, searched)
    ]
    return [*times, f"{memory / 1e6:.0f}", status]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--items", type=int, nargs="+", default=[1_000, 100_000])
    arguments = parser.parse_args()
    run, rows = arguments.out / "run", []
    journals = {items: arguments.out / f"{items}-of-each.sqlite" for items in arguments.items}
    for items, path in journals.items():
        if not path.exists():
            fill(fitted(run), path, items)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for items, path in journals.items():
            rows.append([f"{items:,}", *measure(browser, run, path)])
        print(f"Chromium {browser.version}. Times are in ms: the median, and the slowest.\n")
    columns = ["First item arrived", "First item shown", "Next item shown"]
    columns += [
        "Saved, and a new item fetched",
        "Similar items shown",
        "History searched",
        "Server's memory, MB",
        "Status page",
    ]
    print(markdown.table(["Open items, and answers", *columns], rows))


if __name__ == "__main__":
    main()
