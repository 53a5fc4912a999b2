"""Where a table has its labels, and each row's label as one text that a task can read."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, Self

from layerknn.core import cells as lists
from layerknn.core import tasks
from layerknn.core.classes import UNKNOWN, Classes
from layerknn.core.errors import Either, Error, Option, some
from layerknn.core.wording import loose
from layerknn.data.settings import Reading
from layerknn.data.tables.formats import nested
from layerknn.data.tables.table import Table
from layerknn.data.words import ENTITY_KEYS

_WORDS = {"true": True, "yes": True, "x": True, "false": False, "no": False}
_NUMBER = re.compile(r"([01])([.,]0*)?(e\+?0+)?")
_GLIMPSE = 1_000


def usual_names(reading: Reading) -> list[str]:
    """The names that the one column of labels may have, best first."""
    names = reading.names("label")
    if reading.given("label") or reading.task == tasks.SINGLE:
        return names
    answers = set(map(loose, reading.answers))
    further = ["tags"] if reading.task == tasks.MULTILABEL else ENTITY_KEYS
    further = [name for name in further if loose(name) not in answers]
    if reading.task == tasks.ENTITIES:  # A column `label` may then be about the whole text.
        return [*filter(None, [reading.settings.label_column]), *further, *names]
    return [*names, *further]


def is_prodigys(table: Table) -> bool:
    """Whether the annotation tool Prodigy has exported it."""
    return "_input_hash" in table.header


@dataclass(frozen=True)
class LabelColumns:
    """One column of labels, or a column for each tag.

    Attributes:
        several: Whether a label may have several parts.
        empty_is_none: Whether an empty cell means no tag or entity. It is a missing label in a
            table that has another way to say that, or that has no label at all.
    """

    table: Table
    positions: Sequence[int]
    several: bool = False
    empty_is_none: bool = False

    @classmethod
    def of(
        cls,
        table: Table,
        reading: Reading,
        needed: bool,
        others: Collection[int | None],
        all_known: bool,
    ) -> Self | None:
        """`others` are columns with another use, and the inputs' are among them if `all_known`."""
        names, given = usual_names(reading), reading.given("label")
        one = table.find(names)
        positions = [] if one is None else [one]
        if reading.task in (None, tasks.MULTILABEL) and not given:
            each = _of_classes(table, reading.classes, others, needed and one is None)
            if not each and one is None and needed and all_known:
                each = _of_flags(table, others)
            positions = each if each and (one is None or one in each) else positions
        if not positions and (needed or given):
            each_tag = ", or give each tag a column with its name in "
            also = (each_tag, Either("class_names", "--class-names"))
            remedy = Option("label_column"), *(also if reading.task == tasks.MULTILABEL else ())
            table.column(reading.names("label"), "Name the column with ", *remedy, ".")
        if not positions:
            return None
        found = cls(table, positions, reading.task != tasks.SINGLE)
        is_of_parts = reading.task in (tasks.MULTILABEL, tasks.ENTITIES) or len(positions) > 1
        return replace(found, empty_is_none=is_of_parts and found._leaves_none_empty())

    @cached_property
    def names(self) -> list[str]:
        """Those of the tags, if each has a column."""
        return [self.table.header[x] for x in self.positions] if len(self.positions) > 1 else []

    def is_complete(self) -> bool:
        """Whether every row has a label."""
        rows = (self.cells(cells) for _, cells in self.table)
        return self.empty_is_none or all(map(all, rows))

    def shown_task(self, classes: Classes | None) -> str | None:
        """The task that the first labels show, if they are lists."""
        cells = (self.cells(cells)[0] for _, cells in self.table)
        shown = tasks.allowed(first := list(islice(filter(None, cells), _GLIMPSE)))
        known = (classes.names or ()) if classes else ()
        if shown == (tasks.SINGLE,) and lists.are_separated(first, known):
            return tasks.MULTILABEL
        return shown[0] if shown in ((tasks.MULTILABEL,), (tasks.ENTITIES,)) else None

    def label(self, number: int, cells: Sequence[str]) -> str:
        """One row's label as it is typed, or as JSON spells it. A missing one is empty."""
        own = self.cells(cells)
        if not self.names:
            return own[0] or ("[]" if self.empty_is_none else "")
        typed = dict(zip(self.names, own, strict=True))
        for name, cell in typed.items():
            if _flag(cell) is None and (cell or not self.empty_is_none):
                problem = f'the column "{name}" has "{cell:.60}". Write 1 or 0 there.'
                raise self.table.error(number, problem)
        return _as_json([name for name, cell in typed.items() if _flag(cell)])

    def cells(self, cells: Sequence[str]) -> list[str]:
        """Those of a row that hold its label."""
        values = ((x, nested(cells, x) if self.several else None) for x in self.positions)
        return [cells[x].strip() if value is None else _as_json(value) for x, value in values]

    def _leaves_none_empty(self) -> bool:
        found = False
        for _, cells in self.table:
            for cell in filter(None, self.cells(cells)):
                if _flag(cell) is False if self.names else cell in ("[]", lists.NOTHING):
                    return is_prodigys(self.table)  # It writes both.
                found = True
        return found


@lru_cache
def _flag(cell: str) -> bool | None:
    """Whether a cell says yes or no. None if it says neither."""
    number = _NUMBER.fullmatch(cell.lower())
    return number[1] == "1" if number else _WORDS.get(cell.lower())


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _of_classes(
    table: Table, classes: Classes | None, others: Collection[int | None], needed: bool
) -> list[int]:
    """The column of each class, if all have one."""
    if classes is None or not classes.names:
        return []
    known = set(map(loose, (*classes.names, *classes.former)))
    found: dict[int, int] = {}
    for position, name in enumerate(table.header):
        index = classes.parse(name) if loose(name) in known and position not in others else None
        if index not in (None, UNKNOWN) and found.setdefault(index or 0, position) != position:
            raise Error(f'{table.path} has two columns for the tag "{name}". Rename one.')
    lacking = [classes.name(x) for x in range(classes.count) if x not in found]
    if lacking and needed and len(found) > 1:
        raise Error(f"{table.path} has a column for each tag but {some(lacking)}. Add those.")
    return [] if lacking else sorted(found.values())


def _of_flags(table: Table, others: Collection[int | None]) -> list[int]:
    """The columns that hold nothing but yes and no, if there are several."""
    left = {x for x, name in enumerate(table.header) if name} - {*others, *table.index}
    filled = set()
    for _, cells in table:
        flags = {x: cells[x].strip() for x in left if nested(cells, x) is None}
        left = {x for x, flag in flags.items() if not flag or _flag(flag) is not None}
        filled |= {x for x in left if flags[x]}
    return sorted(left & filled) if len(left & filled) > 1 else []
