"""Entities as users and their tools write them: spans, words with tags, and mentions in a cell."""

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any

from layerknn.core.errors import ArgumentError
from layerknn.core.raw_labels import as_list, is_list, is_nothing, literal, records_of

GivenSpan = tuple[int, int, Any]
"""Offsets in code points, and the type as it was given."""

# Under these, spaCy, Prodigy, doccano and Label Studio keep the spans of one text.
LIST_KEYS = ("spans", "entities", "ents", "result")
_OFFSET_KEYS = (("start", "end"), ("start_offset", "end_offset"), ("start_char", "end_char"))
_TYPE_KEYS = ("entity_group", "entity_type", "label", "labels", "entity", "type", "tag")
_TAG = re.compile(r"([BIESLU])[-_](.+)")
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_ENTRY = re.compile(
    rf"[\s;]*([^:;\n]+):\s*({_QUOTED}|[^;\n]+?)(?:\s+#(\d{{1,9}}))?[ \t\r]*(?:[;\n]|\Z)"
)
_PLAIN = re.compile(r'[^\s;"#]+( [^\s;"#]+)*')


def fields(given: Any) -> Mapping[str, Any] | None:
    """One entity's `start`, `end` and `type`, and any `text`. None if `given` is no entity."""
    if hasattr(given, "start_char") and hasattr(given, "label_"):  # spaCy's.
        given = (given.start_char, given.end_char, given.label_)
    if isinstance(given, Mapping):
        given = given["value"] if isinstance(given.get("value"), Mapping) else given
        start, end = next((x for x in _OFFSET_KEYS if x[0] in given), _OFFSET_KEYS[0])
        kind: Any = next((given[key] for key in _TYPE_KEYS if given.get(key) is not None), None)
        kind = kind[0] if is_list(kind) and len(kind) == 1 else kind
        found = {"start": given.get(start), "end": given.get(end), "type": kind}
        return found | {"text": given.get("text")} if start in given else None
    if is_list(given) and len(given) == 3:
        return dict(zip(("start", "end", "type"), as_list(given), strict=True))
    return None


def entries(label: Any) -> list[Any] | None:
    """The entities or tags in one text's label, unchecked. None if it holds no list."""
    if isinstance(label, Mapping):
        if is_list(label.get("start")):  # Hugging Face's datasets turn the list inside out.
            return records_of(label)
        label = next((label[key] for key in LIST_KEYS if key in label), None)
    if not is_list(label):
        return None
    # Label Studio lists relations and choices among the spans.
    others = ("relation", "choices")
    return [x for x in as_list(label) if not (isinstance(x, Mapping) and x.get("type") in others)]


def read(label: Any, text: str | None) -> list[GivenSpan]:
    """One text's entities in order, from spans in any form or from a tag for each word."""
    if (given := entries(label)) is None:
        raise ArgumentError(
            f"the label must be a list of (start, end, type), not {label!r:.60}. For a text "
            "without entities, give an empty list."
        )
    if given and all(isinstance(x, str) for x in given):
        words = [match.span() for match in re.finditer(r"\S+", text or "")]
        return of_tags(given, words)
    return [_span(x, text) for x in given]


def check_apart(spans: Iterable[GivenSpan]) -> None:
    """Refuses entities that share a character."""
    for first, second in pairwise(sorted(set(spans))):
        if second[0] < first[1]:
            raise ArgumentError(
                f"the entities {first} and {second} overlap. A character can belong to one "
                "entity only, so shorten or remove one."
            )


def _span(given: Any, text: str | None) -> GivenSpan:
    found = fields(given)
    if (
        found is None
        or found["type"] is None
        or not all(_is_whole(found[x]) for x in _OFFSET_KEYS[0])
    ):
        raise ArgumentError(
            f"{given!r:.80} is no entity. Give (start, end, type), with offsets in characters."
        )
    start, end, kind = int(found["start"]), int(found["end"]), found["type"]
    if text is not None and isinstance(quote := found.get("text"), str):
        start, end = _quoting(quote, start, end, text)
    if start < 0 or (text is not None and end > len(text)):
        length = "" if text is None else f", which has {len(text):,} characters"
        raise ArgumentError(
            f"the entity {(start, end, kind)} lies outside its text{length}. Count code points as "
            "Python does, not bytes or UTF-16 units."
        )
    if end <= start or (text is not None and text[start:end].isspace()):
        raise ArgumentError(
            f"the entity {(start, end, kind)} is empty. Its end is the offset after its last "
            "character."
        )
    # People select a space with the words, and no answer could match that.
    words = "" if text is None else text[start:end]
    return start + len(words) - len(words.lstrip()), end - len(words) + len(words.rstrip()), kind


def _is_whole(value: Any) -> bool:
    if isinstance(value, str):
        return value.isdecimal() and len(value) < 10
    return isinstance(value, Real) and not isinstance(value, bool) and float(value).is_integer()


def _quoting(quote: str, start: int, end: int, text: str) -> tuple[int, int]:
    """The offsets at which `text` has the `quote`. Tools in a browser may count UTF-16 units."""

    def squeezed(words: str) -> str:
        return "".join(words.replace("\\n", "").split())  # Label Studio escapes line breaks.

    if squeezed(text[start:end]) == squeezed(quote):
        return start, end
    units = accumulate((1 + (ord(letter) > 0xFFFF) for letter in text), initial=0)
    points = {unit: point for point, unit in enumerate(units)}
    first, last = points.get(start, 0), points.get(end, 0)
    if first < last and squeezed(text[first:last]) == squeezed(quote):
        return first, last
    raise ArgumentError(
        f"an entity quotes {quote!r:.60}, but from {start} to {end} the text has "
        f"{text[start:end]!r:.60}. Correct the offsets, or give the text as it was labelled."
    )


def is_tag(value: Any) -> bool:
    """Whether `value` is a word's tag, such as O or B-PER."""
    return isinstance(value, str) and (value == "O" or bool(_TAG.fullmatch(value)))


def split_tag(tag: str) -> tuple[str, str | None]:
    """A tag's letter and type. A bare type, as the IO scheme allows, is an inner tag."""
    if match := _TAG.fullmatch(tag):
        return match[1], match[2]
    return ("O", None) if tag == "O" else ("I", tag)


def joined(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The text of `words` with a space between them, and each word's offsets in it."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return " ".join(words), [(x, x + len(word)) for x, word in zip(starts, words, strict=False)]


def of_tags(tags: Sequence[str], words: Sequence[tuple[int, int]]) -> list[GivenSpan]:
    """The entities of words with these offsets, in the scheme BIO, IOB1, IO, BIOES or BILOU."""
    if len(tags) != len(words):
        raise ArgumentError(
            f"there are {len(words):,} words but {len(tags):,} tags. Give the text as a list of "
            "words, with a tag for each."
        )
    found: list[GivenSpan] = []
    ongoing = None
    for tag, (start, end) in zip(tags, words, strict=True):
        letter, kind = split_tag(tag.strip())
        if kind is not None:
            continues = letter in "IEL" and kind == ongoing
            found.append((found.pop()[0] if continues else start, end, kind))
        ongoing = kind if letter in "BI" else None
    return found


def mentions(spans: Iterable[GivenSpan], text: str) -> str:
    """Such as `PER: Anna Berg; LOC: Paris #2`, where the number picks one of several places.

    People can type that, and it holds when a spreadsheet changes the text's line ends.
    """
    written, located = [], cache(partial(_places, text=text))
    for start, end, kind in spans:
        words = text[start:end]
        places, is_clear = located(words)
        number = "" if is_clear and places[0] == start else f" #{places.index(start) + 1}"
        plain = _PLAIN.fullmatch(words) and words.isprintable()
        written.append(
            f"{kind}: {words if plain else json.dumps(words, ensure_ascii=False)}{number}"
        )
    return "; ".join(written)


def types_mentioned(cell: str) -> list[str]:
    return [match[1].strip() for match in _ENTRY.finditer(cell)]


def spelt(cell: str) -> Any:
    """The spans or tags that a cell lists. None if it may hold `mentions`."""
    if (found := literal(cell)) is not None:
        return found
    if is_nothing(cell):
        return []
    return cell.split() if all(map(is_tag, cell.split())) else None


def of_cell(cell: str, text: str | None) -> Any:
    """The label in a cell: a list, or `mentions` in the `text`."""
    if (given := spelt(cell)) is not None:
        return given
    if text is None:
        raise ArgumentError(f"the text is not at hand, so give offsets in place of {cell!r:.60}.")
    found, position, located = [], 0, cache(partial(_places, text=text))
    while cell[position:].strip("; \t\r\n"):
        if not (match := _ENTRY.match(cell, position)):
            raise ArgumentError(
                f"{cell[position:].strip()!r:.60} is no entity. Write a type, a colon and the "
                'words, as in "PER: Anna Berg; LOC: Paris".'
            )
        kind, words, number = match.groups()
        words, position = _unquoted(words), match.end()
        # An accent may be one character with its letter or a second one, and both look the same.
        forms = (unicodedata.normalize(form, words) for form in ("NFC", "NFD"))
        words = next((x for x in (words, *forms) if located(x)[0]), words)
        places, is_clear = located(words)
        if not places:
            raise ArgumentError(f"the text has no {words!r:.60}. Copy the words exactly.")
        if not (1 <= int(number) <= len(places) if number else is_clear):
            raise ArgumentError(
                f"the text has {words!r:.60} in {len(places)} places. Say which one is meant, by "
                f'" #1" to " #{len(places)}" after the words.'
            )
        start = places[int(number or 1) - 1]
        found.append((start, start + len(words), kind.strip()))
    return found


def _unquoted(words: str) -> str:
    try:
        return json.loads(words, strict=False) if re.fullmatch(_QUOTED, words) else words
    except ValueError:
        return words


def _places(words: str, text: str) -> tuple[list[int], bool]:
    """Where `words` begin, first as whole words, and whether the first is plainly the one."""

    def splits_a_word(place: int) -> bool:
        around = text[max(place - 1, 0) : place + 1]
        return len(around) == 2 and all(unicodedata.category(x)[0] in "LMN" for x in around)

    starts, start = [], -1
    while (start := text.find(words, start + 1)) >= 0:
        starts.append(start)
    inner = {x for x in starts if splits_a_word(x) or splits_a_word(x + len(words))}
    return sorted(starts, key=inner.__contains__), 1 in (len(starts), len(starts) - len(inner))
