"""Makes the README's screenshot, report.png beside this file, from the demo's report.

python docs/images/screenshot.py
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

COLOURS = 96


def screenshot(report: Path) -> Image.Image:
    """The review queue, at its most doubtful prediction."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1360, "height": 860})
        page.goto(f"{report.as_uri()}#review")
        return Image.open(io.BytesIO(page.screenshot())).convert("RGB")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        run = Path(temporary, "digits")
        command = Path(sys.executable).with_name("layerknn")
        subprocess.run([command, "demo", "--out", run], check=True)
        image = screenshot(run / "report.html")
    small = image.quantize(COLOURS, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    small.save(Path(__file__).with_name("report.png"), optimize=True)


if __name__ == "__main__":
    main()
