"""What the messages about the queue and the journal share."""

import os
import shlex
from pathlib import Path


def counted(count: int, noun: str) -> str:
    """Such as `1 label` or `1,200 labels`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def command(*words: str | Path, journal: Path | None = None) -> str:
    """A command to paste into this system's shell, with the journal if that is not the default."""
    parts = ["layerknn", *map(str, words), *(["--journal", str(journal)] if journal else [])]
    if os.name == "nt":
        from subprocess import list2cmdline

        return list2cmdline(parts)
    return shlex.join(parts)
