"""Turns the labels that people type into the model's class indices."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from layerknn.core.classes import UNKNOWN
from layerknn.core.errors import Error, closest, some, warn
from layerknn.data.tables.formats import loose

# LABEL_3 is what Hugging Face calls a class that has no name, and 3.0 what pandas makes of 3.
_WHOLE = re.compile(r"(?:LABEL_)?([+-]?\d{1,18})(?:[.,]0)?", re.IGNORECASE)


def names_from(labels: Mapping[str, str], classes: int) -> list[str] | None:
    """The class names that training `labels` imply for a model with none. None for indices.

    Sorted order is how torchvision, Keras and scikit-learn number classes. That is only known
    when every class occurs.
    """
    known = [label for label in labels if not _is_unknown(label)]
    if all(_whole(label) is not None for label in known):
        return None
    names = sorted(labels if len(labels) == classes else known)
    if len(names) != classes:
        raise Error(
            f"The model has {classes} classes without names, and the data has {len(names)} labels: "
            f"{some(names, 12)}. Correct the labels, or list the model's classes in its order "
            "with --class-names."
            + " Or has the model no classification head?"
            * (classes >= 2 * len(names))
        )
    warn(
        f"The model does not name its classes, so they are taken to be the labels in sorted order "
        f"({_order(names)}). If it was trained with another order, use --class-names."
    )
    return names


def warn_if_reordered(given: Sequence[str], own: Sequence[str]) -> None:
    """Names may replace the model's own, but its own in other places are probably a mistake."""
    known = set(map(_key, own))
    pairs = zip(map(_key, given), map(_key, own), strict=False)
    if any(new != old and new in known for new, old in pairs):
        warn(
            f"--class-names has the model's own names in another order ({_order(given)}). The "
            f"model says {_order(own)}. Leave the option out unless the model is wrong."
        )


def indices(
    labels: Mapping[str, str], names: Sequence[str] | None, classes: int, mixed: bool = False
) -> dict[str, int]:
    """The class index of each of `labels`, which maps them to their places.

    A label is a class's name, exactly or but for case and spacing. It may be an index if no name
    is a number, and all labels are indices or `mixed` allows both.
    """
    exact, similar = defaultdict(list), defaultdict(list)
    for index, name in enumerate(names or ()):
        exact[name].append(index)
        similar[_key(name)].append(index)
    numeric_names = any(isinstance(key, int) for key in similar)
    by_index = not numeric_names and (
        mixed or not names or all(_whole(x) is not None or _is_unknown(x) for x in labels)
    )
    found = {}
    for label, place in labels.items():
        matches = exact.get(label) or similar.get(_key(label), [])
        number = _whole(label)
        if not matches and by_index and number is not None and 0 <= number < classes:
            matches = [number]
            if names and not mixed:
                warn(
                    f"The labels are numbers, so they are read as class indices ({_order(names)})."
                )
        if not matches and _is_unknown(label):
            matches = [UNKNOWN]
            if loose(label) == "unknown" and not mixed:
                warn(
                    f'{place}: the label "{label}" is read as "none of the classes", so that any '
                    "answer to it is an error. If it means no label, delete such rows."
                )
        if len(matches) != 1:
            raise Error(f"{place}: {_refusal(label, matches, names, classes)}")
        found[label] = matches[0]
    return found


def as_they_are(labels: Iterable[str]) -> dict[str, int | str]:
    """Labels or answers of a model whose classes are not known yet: all numbers, or all names.

    Spellings that differ only in case and spacing are one class. "unknown" may be one too.
    """
    found: dict[str, int | str] = {}
    spellings: dict[str, str] = {}
    for label in labels:
        is_none = _is_unknown(label) and loose(label) != "unknown"
        found[label] = UNKNOWN if is_none else spellings.setdefault(loose(label), label)
    numbers = {label: x if isinstance(x, int) else _whole(x) for label, x in found.items()}
    return found if None in numbers.values() else {x: n or 0 for x, n in numbers.items()}


def are_placeholders(labels: Iterable[str], names: Sequence[str] | None) -> bool:
    """Whether every label is "unknown", which is then what the data says in place of labels."""
    return set(map(loose, labels)) == {"unknown"} and "unknown" not in map(loose, names or ())


def _is_unknown(label: str) -> bool:
    return _whole(label) == UNKNOWN or loose(label.strip("()")) in ("unknown", "none of these")


def _refusal(label: str, matches: list[int], names: Sequence[str] | None, classes: int) -> str:
    if matches:
        return (
            f'the label "{label}" fits the classes {some(matches)}. Write class indices, or build '
            "with --class-names that differ."
        )
    if names:
        return (
            f'the model has no class "{label:.200}". The closest names are '
            f"{closest(label[:200], names)}. Correct the label, or build with --class-names."
        )
    return (
        f'the label "{label:.200}" is not a class index from 0 to {classes - 1}, and the classes '
        "have no names. Correct it, or build with --class-names, listed in the model's order."
    )


def _order(names: Sequence[str]) -> str:
    shown = [f"{index} = {name}" for index, name in enumerate(names[:12])]
    return ", ".join(shown + ["..."] * (len(names) > len(shown)))


def _whole(label: str) -> int | None:
    match = _WHOLE.fullmatch(label)
    return int(match[1]) if match else None


def _key(name: str) -> str | int:
    number = _whole(name.strip())
    return loose(name) if number is None else number
