"""A text file's lines."""

import json
from collections.abc import Iterator
from pathlib import Path

from layerknn.core.errors import Error

MAX_ROW_LENGTH = 2**24


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """The decoded lines, with every line end as a line feed."""
    with path.open("rb") as binary:
        codec = encoding or json.detect_encoding(binary.read(4))
    number = 0
    try:
        with path.open(encoding=codec, errors="surrogateescape") as file:
            while line := file.readline(MAX_ROW_LENGTH + 1):
                number += 1
                if len(line) > MAX_ROW_LENGTH:
                    raise Error(f"{path}, row {number}: it is over the limit of 16 MB. Shorten it.")
                line.encode()  # Refuses the escapes here, where the line is known.
                yield line.removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise Error(
            f"{path}, row {number or 1}: this is not {codec} text. Save the file as UTF-8, or name "
            "its encoding, such as --encoding cp1252."
        ) from error
