"""A text file's lines."""

import json
from collections.abc import Iterator
from pathlib import Path

from layerknn.errors import Error


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """The decoded lines, with every line end as a line feed."""
    with path.open("rb") as binary:
        codec = encoding or json.detect_encoding(binary.read(4))
    number = 0
    try:
        with path.open(encoding=codec, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):  # noqa: B007
                line.encode()  # Refuses the escapes here, where the line is known.
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Error(
            f"{path}, row {number or 1}: this is not {codec} text. Save the file as UTF-8, or name "
            "its encoding, such as --encoding cp1252."
        ) from error
