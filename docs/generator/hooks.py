"""Adds the generated pages to the site. MkDocs calls these functions."""

from pathlib import Path

import command_reference
import python_reference
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

_CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_REFERENCES = {
    "reference/python.md": python_reference.page,
    "reference/command-line.md": command_reference.page,
}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the changelog, whose links are written from the folder above."""
    text = _CHANGELOG.read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Continues a reference's written beginning with its generated part."""
    generate = _REFERENCES.get(page.file.src_uri)
    return f"{markdown}\n\n{generate()}" if generate else markdown
