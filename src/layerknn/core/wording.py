"""How messages spell counts, sizes, options and commands, and how typed names are compared."""

import math
import os
import re
import shlex
import unicodedata
from pathlib import Path


def counted(count: int, noun: str) -> str:
    """Such as `1 label` or `1,200 labels`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def command(*words: str | Path, journal: object = None) -> str:
    """A command to paste into this system's shell, with the journal if that is not the default."""
    parts = ["layerknn", *map(str, words), *(["--journal", str(journal)] if journal else [])]
    if os.name == "nt":
        from subprocess import list2cmdline

        return list2cmdline(parts)
    return shlex.join(parts)


def loose(name: str) -> str:
    """`name` without the differences that people overlook: letter case, spaces and underscores."""
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", folded)


def flag(name: str) -> str:
    """The option for an argument's name: `--max-risk` for `max_risk`."""
    return f"--{name.replace('_', '-')}"


def in_bytes(count: float) -> str:
    """A number of bytes, such as `3.2 MB`."""
    power = min(int(math.log(max(count, 1), 1000)), 4)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count:.0f} B"


def percent(share: float) -> str:
    """A limit or a level with the digits that the user gave it, such as "2.5%"."""
    return f"{100 * share:g}%"
