"""The samples in DATA, whatever form it has."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from layerknn.core.checks import MAX_ID_LENGTH
from layerknn.core.errors import Error
from layerknn.data.settings import Kind
from layerknn.data.tables.formats import Table


class Sample(NamedTuple):
    """One sample, before any preprocessing.

    Attributes:
        place: Where it is, for messages.
        value: A text, a file's path, a vector of features or a dictionary of arrays.
        label: As typed. None if labels were not asked for.
        id: None if the data has no ids.
        pair: The second text, for a model that takes two.
        answers: The model's answer as typed, and then its scores, if they are in the table.
    """

    place: str
    value: Any
    label: str | None = None
    id: str | int | None = None
    pair: str | None = None
    answers: Sequence[Any] = ()


@dataclass(frozen=True)
class Samples:
    """Samples that have been read through once, and can be streamed again.

    Attributes:
        labels: Each distinct label, with the place where it first occurs.
        features: The names of a table's numeric columns, in the model's order.
        table: The table whose rows they are.
        categories: Those of the features that are words.
    """

    path: Path
    kind: Kind
    count: int
    labels: Mapping[str, str]
    features: Sequence[str] | None
    read: Callable[[], Iterable[Sample]]
    table: Table | None = None
    categories: Sequence[str] = ()

    @classmethod
    def scan(
        cls,
        path: Path,
        kind: Kind,
        read: Callable[[], Iterable[Sample]],
        features: Sequence[str] | None = None,
    ) -> Self:
        """Reads all of it, so that a broken row is refused before the slow work starts."""
        count, ids = 0, set()
        labels: dict[str, str] = {}
        for place, _, label, name, *_ in read():
            count += 1
            if label == "":
                raise Error(f"{place}: the label is empty. Fill it in, or delete the row.")
            if label is not None:
                labels.setdefault(label, place)
            if name == "":
                raise Error(f"{place}: the id is empty. Give every sample an id of its own.")
            if isinstance(name, str) and (len(name) > MAX_ID_LENGTH or "\0" in name):
                raise Error(
                    f"{place}: the id has a NUL character, or over {MAX_ID_LENGTH:,} characters. "
                    "Shorten it, or name another column with --id-column."
                )
            if name is not None and name in ids:
                raise Error(
                    f'{place}: an earlier sample has the id "{name}" too. Make the ids unique, or '
                    "name another column with --id-column."
                )
            ids.add(name)
        if not count:
            raise Error(f"{path} holds no samples.")
        return cls(path, kind, count, labels, features, read)

    def first(self) -> Sample:
        """The first sample."""
        return next(iter(self.read()))

    def chunks(self, size: int) -> Iterator[list[Sample]]:
        """The samples in their order, `size` at a time."""
        samples = iter(self.read())
        while chunk := list(islice(samples, size)):
            yield chunk

    def columns(self, names: Sequence[str] | None) -> Iterator[dict[str, str]]:
        """Each sample's cells as typed, in the columns `names` or else in all that have a name."""
        if (table := self.table) is None:
            raise Error(f"{self.path} is no table, so it has no columns to keep.")
        names = names or [name for name in table.header if name]
        positions = [table.column([name], "Check its spelling.") for name in names]
        return ({table.header[i]: cells[i] for i in positions} for _, cells in table)
