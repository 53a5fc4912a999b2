"""Gives the model every batch in the form of its training data, with columns matched by name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Self

import numpy as np

from layerknn.core import samples
from layerknn.core.errors import ArgumentError, some, warn
from layerknn.core.raw_labels import label_array
from layerknn.data.batches import LABEL_KEYS, RAW_KEYS, Batch, batch_of, is_array, is_bare

ANSWER = "column:"


@dataclass(frozen=True)
class InputLayout:
    """What the model is given.

    Attributes:
        form: `any` leaves all but data frames alone, as a network needs. `plain` is one array or
            list, which a table holds in the only one of `columns`. The others are tables.
        columns: Their names, in the model's order. A dictionary's may be numbers.
        pairs: Whether each text comes with a second one.
        answers: Columns that hold the model's answers. They move to the batch's originals.
        axes: Those of one sample, if samples come as a list of arrays, which is how batches do too.
    """

    form: str = "any"
    columns: Sequence[Any] | None = None
    pairs: bool = False
    answers: Sequence[Any] = ()
    axes: int | None = None

    @classmethod
    def of_network(cls, first: Batch) -> Self:
        names = (
            _own_names(first) if samples.is_frame(first.inputs) and not first.originals else None
        )
        return cls("any", names, "text_pair" in first.originals and is_bare(first))

    @classmethod
    def of(
        cls, first: Batch, takes: str | None, asked: Sequence[str] | None, answers: Sequence[str]
    ) -> Self:
        """For a model that `takes` a form of table, `raw` samples or anything.

        It may have `asked` for certain columns.
        """
        pairs, table = "text_pair" in first.originals, table_of(first.inputs)
        if asked:
            return cls("frame", list(asked), pairs)
        if table is None:
            kinds = [key for key in RAW_KEYS if key in first.originals]
            listed = isinstance(first.inputs, list) and is_array(first.inputs[0])
            return cls("plain", kinds[:1], pairs, answers, first.inputs[0].ndim if listed else None)
        names = [name for name in _own_names(first) or table if name not in answers]
        if not names:
            raise ArgumentError(f"The data holds nothing but the model's answers, {some(answers)}.")
        raw = [name for name in names if name in first.originals]
        as_given = takes is None and not isinstance(first.inputs, dict)
        if len(names) == 1 and not as_given and takes != "records":
            raw = names if samples.are_raw(table[names[0]]) else raw
        elif takes == "raw" and not raw and "path" in names and first.originals:
            raw = ["path"]
        if takes == "raw" and raw:
            return cls("plain", raw[:1], pairs, answers)
        takes = None if takes == "raw" else takes
        others = [name for name in names if name not in raw]
        single = isinstance(first.inputs, dict) or (takes == "array" and raw)
        if single and len(others) == 1 and getattr(table[others[0]], "ndim", 1) > 1:
            return cls("plain", others, pairs, answers)
        if single and len(names) == 1 + pairs and (raw or takes is None):
            return cls("plain", ["text"] if pairs else names, pairs, answers)
        if takes == "array" and raw:
            warn(f"The model names no columns, so it gets {some(raw[:1])} alone.")
            return cls("plain", raw[:1], pairs, answers)
        forms: dict[type, str] = {dict: "dictionary", list: "records"}
        own = forms.get(type(first.inputs), "frame")
        return cls(takes or own, names, pairs, answers)

    def conform(self, batch: Batch) -> Batch:
        """The batch in this layout. One that is so already stays the same."""
        batch = self._with_label_column(self._paired(batch))
        table = table_of(batch.inputs)
        if self.form == "any":
            is_frame = samples.is_frame(batch.inputs)
            return replace(batch, inputs=self.frame(batch.inputs)) if is_frame else batch
        moved = {ANSWER + x: _values(table[x]) for x in self.answers if table and x in table}
        batch = replace(batch, originals={**batch.originals, **moved})
        if self.form == "plain":
            plain = batch_of(inputs := self._plain(batch, table), [0] * len(batch))
            return replace(batch, inputs=inputs, originals={**plain.originals, **batch.originals})
        if self.form == "records" and table is not None:
            # A record may leave a key out.
            kept = {x: list(table[x]) for x in table if x not in self.answers}
            rows = (zip(kept, row, strict=True) for row in zip(*kept.values(), strict=True))
            records = [{key: x for key, x in row if not samples.is_gap(x)} for row in rows]
            return replace(batch, inputs=records)
        if self.form == "dictionary" and table is not None:
            return replace(batch, inputs={x: _values(table[x]) for x in self._found(table)})
        frame = self.frame(batch.inputs)
        if self.form == "records":
            return self.conform(replace(batch, inputs=frame))
        if self.form == "dictionary":
            return replace(batch, inputs={name: _values(frame[name]) for name in frame})
        return replace(batch, inputs=_array(frame) if self.form == "array" else frame)

    def table(self, batch: Batch) -> Any:
        """The model's columns as a data frame. None if the batch is no table of single values."""
        inputs = self._with_label_column(batch).inputs
        blocks = isinstance(inputs, dict) and any(
            getattr(x, "ndim", 1) > 1 for x in inputs.values()
        )
        return None if blocks or table_of(inputs) is None else self.frame(inputs)

    def _with_label_column(self, batch: Batch) -> Batch:
        """In a bare data frame, a feature that is called `label` was taken for the labels."""
        taken = [x for x in batch.left_out if x in LABEL_KEYS and x in (self.columns or ())]
        if not taken or not samples.is_frame(batch.inputs):
            return batch
        frame = batch.inputs.assign(**{taken[0]: batch.labels})
        return replace(batch, inputs=frame, labels=None, left_out=())

    def _paired(self, batch: Batch) -> Batch:
        single = "text" in batch.originals and "text_pair" not in batch.originals
        if not (self.pairs and single and is_bare(batch)):
            return batch
        # Bare pairs look like texts with their labels.
        listed = isinstance(batch.inputs, list) and batch.labels is not None
        second = label_array(batch.labels).tolist() if listed else []
        if not second or not all(isinstance(text, str) for text in second):
            raise ArgumentError(_NO_PAIRS)
        pairs = list(zip(batch.inputs, second, strict=True))
        return Batch(pairs, None, batch.ids, {"text": batch.inputs, "text_pair": second})

    def _plain(self, batch: Batch, table: Mapping[str, Any] | None) -> Any:
        if ("text_pair" in batch.originals) != self.pairs:
            raise ArgumentError(_NO_PAIRS if self.pairs else _PAIRS)
        if self.pairs:
            return list(zip(batch.originals["text"], batch.originals["text_pair"], strict=True))
        if table is None:
            return batch.inputs
        names = [x for x in _own_names(batch) or table if x not in self.answers]
        named = [x for x in self.columns or () if x in table]
        arrays = [x for x in names if getattr(table[x], "ndim", 1) > 1]
        if len(chosen := named or arrays or names) == 1 and (self.columns or arrays):
            return _values(table[chosen[0]])
        if self.columns and self.columns[0] in RAW_KEYS:
            self._found(table)
        return _array(replace(self, columns=names).frame(batch.inputs))

    def frame(self, inputs: Any) -> Any:
        pandas, columns = import_module("pandas"), list(self.columns or ())
        if table_of(inputs) is None:
            rows = inputs if isinstance(inputs, list) else _dense(inputs)
            frame = pandas.DataFrame(rows).infer_objects()
            if frame.shape[1] != len(columns):
                raise ArgumentError(
                    f"The model takes {len(columns)} columns ({some(columns)}), but these samples "
                    f"have {frame.shape[1]}. Pass a data frame with those columns."
                )
            return frame.set_axis(columns, axis=1)
        if isinstance(inputs, dict):
            blocks = [x for x in inputs.values() if getattr(x, "ndim", 1) > 1]
            if len(blocks) == 1 and not set(columns) & set(inputs):
                return self.frame(blocks[0])
            inputs = {name: _values(inputs[name]) for name in self._found(inputs)}
        frame = inputs if samples.is_frame(inputs) else pandas.DataFrame(inputs)
        if isinstance(inputs, list):
            return frame.reindex(columns=columns)
        if not columns:
            numbered = set(frame) == set(range(frame.shape[1]))
            return frame.sort_index(axis=1) if numbered else frame
        own = {str(name): name for name in frame}
        if len(own) < frame.shape[1]:
            raise ArgumentError(f"Some columns share a name: {some(frame)}. Rename them.")
        # Columns that are only numbered, here or for the model, have nothing but their places.
        places = list(map(str, range(len(columns))))
        if (
            len(own) == len(columns)
            and places in (list(own), list(map(str, columns)))
            and not (set(own) & set(map(str, columns)))
        ):
            return frame.set_axis(columns, axis=1)
        return frame[[own[name] for name in self._found(own)]]

    def _found(self, table: Mapping[str, Any]) -> list[str]:
        """The table's own names for `columns`."""
        similar = {_key(name): name for name in table}
        found = [x if x in table else similar.get(_key(x)) for x in self.columns or ()]
        if missing := [x for x, name in zip(self.columns or (), found, strict=True) if not name]:
            raise ArgumentError(
                f"The model takes the columns {some(missing)}, which these samples lack. They have "
                f"{some(table, 10)}."
            )
        return [name for name in found if name]


_NO_PAIRS = 'The run was built on pairs of texts. Give the second of each under "text_pair".'
_PAIRS = 'The run was built on single texts, so the model would not see "text_pair". Remove it.'


def _key(name: str) -> str:
    """LightGBM stores the names of columns with underscores for their spaces."""
    return str(name).replace(" ", "_")


def table_of(inputs: Any) -> Mapping[str, Any] | None:
    """The columns of a data frame, a dictionary or a list of records. Those of a frame are lazy."""
    if samples.is_frame(inputs):
        return _Columns(inputs)
    if isinstance(inputs, list) and inputs and isinstance(inputs[0], Mapping):
        keys = () if samples.is_sound(inputs[0]) else dict.fromkeys(k for x in inputs for k in x)
        return {key: [row.get(key) for row in inputs] for key in keys} or None
    return inputs if isinstance(inputs, dict) else None


class _Columns(Mapping[str, Any]):
    def __init__(self, frame: Any) -> None:
        self._frame, self._names = frame, {str(name): name for name in frame}

    def __getitem__(self, name: str) -> Any:
        return self._frame[self._names[name]]

    def __iter__(self) -> Any:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _own_names(batch: Batch) -> list[str] | None:
    """A frame's columns, but for its ids and labels. None if they are mere positions."""
    frame = batch.inputs
    if not samples.is_frame(frame) or list(frame) == list(range(frame.shape[1])):
        return None
    labels = None if batch.labels is None else label_array(batch.labels).tolist()
    copies = [key for key in LABEL_KEYS if key in frame and frame[key].tolist() == labels]
    return [str(name) for name in frame if name not in (*batch.left_out, *copies)]


def _values(column: Any) -> Any:
    return batch_of(column).inputs if hasattr(column, "iloc") and column.ndim == 1 else column


def _dense(array: Any) -> np.ndarray:
    array = array.toarray() if samples.is_sparse(array) else np.asarray(array)
    return array.reshape(len(array), -1) if is_array(array) else array


def _array(frame: Any) -> np.ndarray:
    numbers = all(kind.kind in "biuf" for kind in frame.dtypes)
    return samples.numbers_of(frame) if numbers else frame.to_numpy(object, na_value=np.nan)
