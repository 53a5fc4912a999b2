"""The words of a text. They are small, so that the entities that people mark end at their edges."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np

from layerknn.core.outputs import Words

# These scripts put no spaces between words, so each character counts as one.
_UNSPACED = re.compile(r"CJK|IDEOGRAPHIC|HIRAGANA|(HALFWIDTH )?KATAKANA|THAI|LAO|KHMER|MYANMAR")
_EMOJI_MARKS = ("EMOJI MODIFIER", "TAG ", "CANCEL TAG")
# In the letters of `_Roles`: letters and digits, a flag, or one sign with all that is joined to it.
_WORD = re.compile(r"a(?:[jf]*[am])*|rr|[sr](?:m|js)*|m+")


class _Roles(dict[int, str]):
    """Gives each code point a letter for its role in a word."""

    def __missing__(self, point: int) -> str:
        self[point] = _role(chr(point))
        return self[point]


def _role(character: str) -> str:
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if character.isspace() or category == "Cc" or name == "ZERO WIDTH SPACE":
        return " "
    if category[0] == "M" or name.startswith(_EMOJI_MARKS):
        return "m"
    if category == "Cf":
        return "j" if name == "ZERO WIDTH JOINER" else "f"
    if name.startswith("REGIONAL INDICATOR"):
        return "r"
    return "a" if category[0] in "LN" and not _UNSPACED.match(name) else "s"


_ROLES = _Roles()


def split(text: str, cuts: Collection[int] = ()) -> np.ndarray:
    """The offsets of the words in code points, (words, 2). No word reaches across any of `cuts`."""
    found = [match.span() for match in _WORD.finditer(text.translate(_ROLES))]
    if cuts:
        edges = ([a, *(x for x in range(a + 1, b) if x in cuts), b] for a, b in found)
        found = [word for inner in edges for word in pairwise(inner)]
    return np.array(found, np.int64).reshape(-1, 2)


def of_texts(texts: Sequence[str]) -> Words:
    return Words.of(list(map(split, texts)))
