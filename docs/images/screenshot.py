"""Makes the screenshots beside this file, app.png, status.png and report.png, from the demo.

python docs/images/screenshot.py [RUN]

RUN is a folder that `layerknn demo --out RUN` has made. Without it, the demo runs first.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

COMMAND = Path(sys.executable).with_name("layerknn")
# The picture shows an item with similar rows in several classes.
TELLING = 'document.querySelectorAll(":not(.far) > .examples > *").length >= 10'


def save(page: Page, name: str) -> None:
    page.mouse.move(0, 0)
    image = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    image.save(Path(__file__).with_name(name), optimize=True)


def report(page: Page, run: Path) -> None:
    """The most doubtful prediction, with its neighbours."""
    page.set_viewport_size({"width": 1360, "height": 868})
    page.goto(f"{(run / 'report.html').as_uri()}#review")
    page.keyboard.press("e")
    page.wait_for_selector(".trace")
    save(page, "report.png")


def app(page: Page, run: Path) -> None:
    """An item of the queue, and the status page."""
    command = [COMMAND, "review", run, "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.set_viewport_size({"width": 1280, "height": 660})
            page.goto(next(line for line in server.stdout if line.startswith("http")).strip())
            page.fill("form input", "Reviewer")
            page.keyboard.press("Enter")
            while page.wait_for_selector(".choose") and not page.evaluate(TELLING):
                page.wait_for_selector("body[data-keys=ready]")
                page.keyboard.press("s")
            page.wait_for_selector("#last .warning", state="detached")
            save(page, "app.png")
            page.click("nav a[href='#status']")
            bottom = page.locator("#days").evaluate("x => x.getBoundingClientRect().bottom")
            page.set_viewport_size({"width": 1280, "height": int(bottom) + 11})
            save(page, "status.png")
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary, sync_playwright() as playwright:
        run = Path(temporary, "digits")
        if sys.argv[1:]:
            shutil.copytree(sys.argv[1], run)
        else:
            subprocess.run([COMMAND, "demo", "--out", run], check=True)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view in (report, app):
            view(browser.new_page(), run)


if __name__ == "__main__":
    main()
