"""Reads a data file's samples: which reader it needs, and a table's rows."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from layerknn.core import raw_labels, spans, tasks
from layerknn.core.errors import ArgumentError, Error, Option, some, warn
from layerknn.core.wording import loose
from layerknn.data import labels, records, words
from layerknn.data.labels import LabelColumns
from layerknn.data.records import Reading, Sample, Samples
from layerknn.data.schema import Features, Schema, settled
from layerknn.data.settings import USUAL_COLUMNS, Kind, Settings, refuse_given
from layerknn.data.tables import writers
from layerknn.data.tables.formats import (
    CONLL,
    SUFFIXES,
    ConllColumns,
    nested,
    open_conll,
    open_table,
)
from layerknn.data.tables.table import WORKBOOKS, Table

MAX_TEXT_LENGTH = 1_000_000
OPTIONS = (*(f"{role}_column" for role in USUAL_COLUMNS), "feature_columns", "encoding", "sheet")
_INPUT_OPTIONS = {
    "text_column": "text",
    "text_pair_column": "text",
    "image_column": "image",
    "audio_column": "audio",
    "feature_columns": "features",
}
_OPTIONAL = ("id", "answer", "second")
# How the name of a pair's second column follows from the first's.
_SECOND = {"1$": "2", " a$": " b", "^premise$": "hypothesis", "$": " pair"}


def read_samples(path: Path, reading: Reading, labelled: bool | None) -> Samples:
    """Checks all of a folder of images or sounds, an .npz archive, or one or more tables.

    With `labelled` None, labels are read if every sample has one.
    """
    suffix = path.suffix.lower()
    if not path.exists():
        raise Error(f"There is no file or folder {path}. Check the path.")
    kind = reading.kind
    if files := [path] if _is_conll(path, reading) else _table_files(path, kind):
        tables = [_opened(file, reading, kind, bool(labelled)) for file in files]
        if reading.task is None and (shown := _shown_task(tables[0], reading)):
            intake = replace(reading.intake, task=shown)
            return read_samples(path, replace(reading, intake=intake), labelled)
        kind = kind or _kind(tables[0], reading)
        return _from_tables(path, tables, reading, kind, labelled)
    if reading.intake.answers and reading.settings.input_kind:
        raise Error(f'{path} is no table, so it has no column "{reading.intake.answers[0]}".')
    if path.is_dir() or suffix in records.MEDIA_SUFFIXES:
        refuse_given(vars(reading), OPTIONS, "on image or audio files")
        return records.read_folder(path, labelled, kind)
    if suffix == ".npz":
        refuse_given(vars(reading), ("encoding", "sheet", "text_pair_column"), "on an archive")
        samples = records.read_archive(path, reading, labelled)
        _refuse_other_inputs(reading, samples.kind)
        return samples
    raise Error(
        f"Cannot tell the format of {path}. Data is a folder of images or sounds, or a file that "
        f"ends in {some(['.npz', *SUFFIXES, CONLL[0]], 20)}."
    )


def _is_conll(path: Path, reading: Reading) -> bool:
    """Such files go by many endings, and also by those of tables."""
    suffix = path.suffix.lower()
    if suffix in CONLL or not path.is_file():
        return path.is_file()
    is_known = suffix in (*SUFFIXES, *records.MEDIA_SUFFIXES, ".npz", ".json")
    if reading.task not in (None, tasks.ENTITIES) or (is_known and suffix not in (".txt", ".tsv")):
        return False
    try:
        columns = ConllColumns.of(path, reading.encoding)
    except Error:
        return False
    return columns.is_plain and (bool(reading.task) or columns.prefixed)


def _opened(path: Path, reading: Reading, kind: Kind | None, labelled: bool) -> Table:
    if _is_conll(path, reading):
        refuse_given(vars(reading), ["sheet"], "on a CoNLL file")
        return open_conll(path, reading.encoding)
    needed, exact = _needed(reading, kind, labelled), reading.task == tasks.ENTITIES
    return writers.restored(open_table(path, needed, reading.encoding, reading.sheet, exact))


def _shown_task(table: Table, reading: Reading) -> str | None:
    """The task, if the labels are lists that show it."""
    if (position := table.find(labels.usual_names(reading))) is None:
        return None
    has_words = table.find(words.WORD_KEYS) is not None
    if has_words and loose(table.header[position]) in ("ner tags", "ner"):
        return tasks.ENTITIES
    return LabelColumns(table, [position], True).shown_task(reading.intake.classes)


def _text_names(reading: Reading) -> list[str]:
    takes_words = reading.task == tasks.ENTITIES and not reading.given("text")
    return [*reading.names("text"), *(words.WORD_KEYS if takes_words else ())]


def _table_files(path: Path, kind: Kind | None) -> list[Path]:
    """The file, or those of a folder in the order of their paths. A .txt there may be one text."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in SUFFIXES else []
    names = list(records.files_in(path))
    tables = [x for x in names if Path(x).suffix.lower() in {*SUFFIXES, *CONLL} - {".txt"}]
    others = sorted(x for x in {*names} - {*tables} if not Path(x).name.startswith("_"))
    has_media = any(name.lower().endswith(records.MEDIA_SUFFIXES) for name in others)
    if not tables or (has_media and kind not in ("text", "features")):
        return []
    if any("=" in str(Path(name).parent) for name in tables):
        raise Error(
            f"{path} is a folder of Parquet files or other tables that keeps a column in the names "
            "of its folders. Save the table as one file."
        )
    if others:
        warn(f"{path}: left out {some(others)}, not named as tables.")
    return [path / name for name in tables]


def _refuse_other_inputs(reading: Reading, kind: Kind) -> None:
    others = [option for option, other in _INPUT_OPTIONS.items() if other != kind]
    refuse_given(vars(reading), others, f"here, where the model gets {kind} data")


def _needed(reading: Reading, kind: Kind | None, labelled: bool) -> list[list[str]]:
    """The columns that make a row the header, each with the names that it may have."""
    if kind in ("text", "image", "audio"):
        columns = [_text_names(reading) if kind == "text" else reading.names(kind)]
    elif reading.settings.feature_columns:
        columns = [[name] for name in reading.settings.feature_columns]
    else:
        columns = [[name for role in USUAL_COLUMNS for name in reading.names(role)]]
    return [*columns, labels.usual_names(reading)] if labelled else columns


def settings_like(samples: Samples, settings: Settings) -> Settings:
    """`settings` with what it takes to read other data as `samples` were read."""
    like = replace(
        samples.schema.into(settings),
        input_kind=None if samples.kind == "arrays" else samples.kind,
        feature_columns=list(samples.features or ()) or None,
    )
    if samples.first().pair is not None:
        like = replace(like, text_pair_column=like.text_pair_column or "text_pair")
    return like


class _Places(NamedTuple):
    """Where one table has each part of a sample. Without `features`, the input is at `source`.

    A text may have its `words` in a list, also in place of itself.
    """

    table: Table
    label: LabelColumns | None
    id: int | None
    answer: int | None
    scores: Features | None
    features: Features | None
    source: int
    second: int | None
    words: int | None


def _columns(table: Table, reading: Reading, kind: Kind, labelled: bool) -> _Places:
    def column(role: str, needed: bool) -> int | None:
        names = _text_names(reading) if role == "text" else reading.names(role)
        if needed or reading.given(role):
            remedy = "Name the column with ", Option(f"{role}_column"), "."
            return table.column(names, *remedy)
        return table.find(names)

    name = column("id", False)
    answer, scores = _answers(table, reading)
    others = {name, answer, *(scores.positions if scores else ())}
    others |= {i for i, x in enumerate(table.header) if loose(x) in reading.aside}
    listed = reading.settings.feature_columns or ()
    inputs = {table.find([x]) for x in listed} if kind == "features" else {column(kind, False)}
    label = LabelColumns.of(table, reading, labelled, others | inputs, bool(inputs))
    features = second = tokens = None
    if kind == "features":
        others |= {*(label.positions if label else ())}
        features = Features.of(table, reading.settings.feature_columns, others)
    source = 0 if features else column(kind, True) or 0
    if kind == "text":
        # A run that was built on single texts stays with them.
        paired = reading.settings.text_pair_column
        if paired or reading.given("text_pair") or not reading.settings.input_kind:
            second = column("text_pair", bool(paired))
        if second is None:
            _warn_of_second_text(table, source)
        if reading.task == tasks.ENTITIES:
            tokens = source if (found := table.find(words.WORD_KEYS)) is None else found
    return _Places(table, label, name, answer, scores, features, source, second, tokens)


def _from_tables(
    path: Path,
    tables: Sequence[Table],
    reading: Reading,
    kind: Kind,
    labelled: bool | None,
) -> Samples:
    _refuse_other_inputs(reading, kind)
    first = _columns(tables[0], reading, kind, bool(labelled))
    names = list(first.features.names) if first.features else None
    alike = replace(reading, settings=replace(reading.settings, feature_columns=names))
    parts = [first, *(_columns(table, alike, kind, bool(labelled)) for table in tables[1:])]
    for part in parts:
        if any((getattr(part, x) is None) != (getattr(first, x) is None) for x in _OPTIONAL):
            raise Error(f"{part.table.path} has other columns than {tables[0].path}. Align them.")
    if labelled is None:
        labelled = all(x.label is not None and x.label.is_complete() for x in parts)
    known = Schema()
    if features := [part.features for part in parts if part.features]:
        known = settled(features, reading.intake.schema, reading.intake.mixed)
        parts = [
            part._replace(features=replace(own, schema=known))
            for part, own in zip(parts, features, strict=True)
        ]

    def read() -> Iterator[Sample]:
        for part in parts:
            yield from _rows(part, kind, bool(labelled), reading)

    samples = Samples.scan(path, kind, read, names)
    for own in features:
        if own.table.path.suffix.lower() in WORKBOOKS and (blank := own.empty()):
            warn(
                f"{own.table.path}: the column {some(blank)} has no value in any row. If it holds "
                "formulas, open the file in a spreadsheet, correct any errors, and save it."
            )
    tags = first.label.names if first.label else ()
    return replace(samples, tables=tables, schema=known, tags=tags)


def _rows(columns: _Places, kind: Kind, labelled: bool, reading: Reading) -> Iterator[Sample]:
    table, label, name, answer, scores, features, source, second, _ = columns
    empty = []
    for number, cells in table:
        value: object
        answers: list[Any] = [] if answer is None else [_answer(cells, answer, reading)]
        pair, problem = None if second is None else str(cells[second]), None
        typed = label.label(number, cells) if labelled and label else None
        text, typed = _text(columns, number, cells, typed) if kind == "text" else ("", typed)
        try:
            answers += scores.record(number, cells) if scores else ()
            if features:
                read = features.record if reading.intake.mixed else features.vector
                value = read(number, cells)
            elif kind != "text":
                value = _file(table, number, table.path.parent, str(cells[source]), kind)
            elif max(len(value := text), len(pair or "")) > MAX_TEXT_LENGTH:
                raise table.error(
                    number, f"its text is over {MAX_TEXT_LENGTH:,} characters. Cut it."
                )
            elif not text.strip():
                if reading.tolerant and not (pair or "").strip():
                    raise table.error(number, "its text is empty.")
                empty.append(number)
        except Error as error:
            if not reading.tolerant:
                raise
            own = features.positions if features else [source]
            said = [str(cells[x]) for x in own] if kind != "text" else [text]
            value = said if features else said[0] if kind == "text" else table.path.parent / said[0]
            problem = error
        yield Sample(
            f"{table.path}, row {number}",
            value,
            typed,
            None if name is None else str(cells[name].strip()),
            pair,
            answers,
            number,
            problem=problem,
        )
    if empty:
        warn(f"{table.path}: the text is empty in row {some(empty)}.")


def _answer(cells: Sequence[str], position: int, reading: Reading) -> str:
    """A model's answer as it is typed. A list of tags or entities is spelt as in JSON."""
    value = None if reading.task == tasks.SINGLE else nested(cells, position)
    return cells[position].strip() if value is None else json.dumps(value, default=str)


def _text(
    columns: _Places, number: int, cells: Sequence[str], label: str | None
) -> tuple[str, str | None]:
    """A row's text, which may come as a list of words, and its label with spans for any tags."""
    if (position := columns.words) is None:
        return str(cells[columns.source]), label
    table = columns.table
    verdict = table.find(["answer"]) if labels.is_prodigys(table) else None
    if label and verdict is not None and cells[verdict] != "accept":
        raise table.error(number, "it was not accepted in Prodigy. Delete such rows.")
    own = nested(cells, position)
    if own is None and loose(table.header[position]) in words.WORD_KEYS:
        own = raw_labels.literal(cells[position])
    if isinstance(own, list):  # A word may be stored as a number.
        own = [x if isinstance(x, dict | list) else str(x) for x in own]
    given = spans.spelt(label or "")
    is_tagged = words.has_tags([given])
    if not words.are_words(own) or not (is_tagged or position == columns.source):
        return str(cells[columns.source]), label
    try:
        whole = None if position == columns.source else str(cells[columns.source])
        text, found = words.text_of(own, given if is_tagged else None, whole)
        text.encode()
    except (ArgumentError, UnicodeError) as error:
        raise table.error(number, error) from None
    return text, json.dumps(found, ensure_ascii=False) if is_tagged else label


def _answers(table: Table, reading: Reading) -> tuple[int | None, Features | None]:
    """The column of the model's answers, and those of its scores. Training data may lack them."""
    if not reading.intake.answers:
        return None, None
    answer, *scores = reading.intake.answers
    if not reading.settings.input_kind and table.find([answer]) is None:
        warn(
            f'{table.path} has no column "{answer}". Later data needs the answers under that name.'
        )
        return None, None
    remedy = "The model's answers and scores have to be in the table."
    for name in scores:
        table.column([name], remedy)
    return table.column([answer], remedy), Features.of(table, scores, ()) if scores else None


def _warn_of_second_text(table: Table, first: int) -> None:
    name = loose(table.header[first])
    names = {re.sub(end, other, name) for end, other in _SECOND.items()} - {name}
    if found := [x for x in table.header if loose(x) in {*names, "text pair"}]:
        warn(
            f"{table.path}: the column {some(found)} is not used. If the model takes pairs of "
            "texts, build with ",
            Option("text_pair_column"),
            ".",
        )


def _kind(table: Table, reading: Reading) -> Kind:
    kinds: tuple[Kind, ...] = ("image", "audio", "text")
    if reading.task == tasks.ENTITIES:
        return "text"
    columns = {kind: table.find(reading.names(kind)) for kind in kinds}
    if (paths := columns["audio"]) is not None:  # A column "path" may hold either kind of file.
        _, cells = next(iter(table), (0, table.header))
        if not cells[paths].strip().lower().endswith(records.ENDINGS["audio"]):
            columns["audio"] = None
        elif paths == columns["image"]:
            columns["image"] = None
    present = [kind for kind, column in columns.items() if column is not None]
    if len(present) > 1:
        raise Error(
            f"{table.path} has columns for {' and '.join(present)} inputs, and the model does not "
            "tell which it takes. Name its input with ",
            *[part for kind in present[::-1] for part in (" or ", Option(f"{kind}_column"))][1:],
            ".",
        )
    return present[0] if present else "features"


def _file(table: Table, number: int, folder: Path, cell: str, kind: Kind) -> Path:
    """A relative path starts at the table's folder, or else at the working directory."""
    # A table that was written on Windows has backslashes.
    for name in (cell.strip(), cell.strip().replace("\\", "/")):
        for path in (folder / name, Path(name)):
            if os.path.isfile(path):  # noqa: PTH113 (pathlib fails on a name that is too long)
                return path
    what = "audio file" if kind == "audio" else "image"
    raise table.error(
        number, f'there is no {what} "{cell:.200}". Write its path from {folder.absolute()}.'
    )
