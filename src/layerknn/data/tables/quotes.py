"""Finds rows that two stray double quotes have joined into one valid row."""

from collections.abc import Iterator
from pathlib import Path

from layerknn.core.errors import some, warn
from layerknn.data.tables.table import Row

_MOST_REMEMBERED = 100_000
_LONGEST_LABEL = 200


def watching_quotes(path: Path, rows: Iterator[Row], separator: str) -> Iterator[Row]:
    """Passes `rows` on, and then warns of those whose lines each look like a row.

    Lines of prose look like rows of one column, or of two with a comma. In such a `.csv` file, what
    would be their labels must also occur in that column.
    """
    is_csv = path.suffix.lower() == ".csv"
    suspects: dict[int, set[tuple[int, str]]] = {}
    seen: set[tuple[int, str]] = set()
    for number, cells in rows:
        by_labels = is_csv and separator == "," and len(cells) == 2
        if by_labels and len(seen) < _MOST_REMEMBERED:
            seen.update((i, x.strip()) for i, x in enumerate(cells) if len(x) <= _LONGEST_LABEL)
        text = separator.join(cells)
        if "\n" in text and not (is_csv and len(cells) == 1):
            lines = [line.split(separator) for line in text.split("\n") if line]
            if len(lines) > 1 and all(len(line) == len(cells) for line in lines):
                other = int("\n" in cells[0])
                suspects[number] = {(other, line[other].strip()) for line in lines if by_labels}
        yield number, cells
    if merged := [number for number, labels in suspects.items() if labels <= seen]:
        warn(
            f"{path}, row {some(merged)}: double quotes join lines that look like rows of their "
            'own. If they are, put quotes around each such cell, and write those inside it as "".'
        )
