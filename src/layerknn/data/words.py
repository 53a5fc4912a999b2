"""Texts that come as lists of words, and entities under the keys that tools give them.

Words are joined by spaces and their tags become spans, so nothing further on meets either.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from layerknn.core import checks, parts, samples, spans, tasks
from layerknn.core.errors import ArgumentError
from layerknn.core.raw_labels import as_list, is_list, rows_of
from layerknn.data.batches import LABEL_KEYS

WORD_KEYS = ("tokens", "words")
ENTITY_KEYS = ("spans", "entities", "ner_tags", "tags", "ner")


def are_words(value: Any) -> bool:
    """Whether `value` is one text as a list of strings."""
    is_flat = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return is_flat and all(isinstance(word, str) for word in value)


def text_of(words: Sequence[str], label: Any, text: str | None) -> tuple[str, Any]:
    """The text of `words`, and its `label` with spans in place of any tags.

    Where the `text` itself is at hand, the words are looked up in it.
    """
    text, places = spans.joined(list(words)) if text is None else (text, _found(words, text))
    if is_list(label) and not any(map(spans.fields, tags := as_list(label))):
        if not are_words(tags):
            raise ArgumentError(
                f"the tags are numbers, like {tags[0]!r:.20}, and nothing says what they stand "
                'for. Give their names, such as "O" and "B-PER".'
            )
        return text, spans.of_tags(tags, places) if tags else []
    return text, label


def _found(words: Sequence[str], text: str) -> list[tuple[int, int]]:
    places, end = [], 0
    for word in words:
        if (start := text.find(word, end)) < 0:
            raise ArgumentError(f"the text lacks its word {word!r:.60}. Give only one of them.")
        places.append((start, end := start + len(word)))
    return places


class WordJoiner:
    """Turns the words in some data into texts, if its labels or its `task` show entities.

    The columns of a model's `answers` stay as they are, whatever they are called.
    """

    def __init__(self, data: Any, task: str | None, answers: Collection[str] = ()) -> None:
        self._task, self._answers = task, answers
        features = getattr(getattr(data, "dataset", data), "features", None)
        described = features.items() if isinstance(features, Mapping) else ()
        self._names = {key: names for key, x in described if (names := _tag_names(x))}

    def whole(self, data: Any) -> Any:
        """Data that is one batch, as `batch` gives it. Any other stays as it is."""
        if type(data) in (tuple, list) and len(data) == 2:
            if self.is_sample(data[0]) and not are_words(data[0]):
                return data
            data = type(data)([_in_memory(data[0]), _in_memory(data[1], of_labels=True)])
        return self.batch(_in_memory(data))

    def is_sample(self, item: Any) -> bool:
        """Whether `item` is one text's words, which could otherwise pass for a batch of texts."""
        words, label = self._parts(item)
        if not are_words(words) or any(" " in word.strip() for word in words):
            return False
        if self._task == tasks.ENTITIES and (label is None or isinstance(item, Mapping)):
            return True
        tags = as_list(label) if is_list(label) else []
        is_span = bool(tags) and spans.fields(tags[0]) and not are_words(tags[0])
        is_tagged = are_words(tags) and len(tags) == len(words)
        return bool(is_span or is_tagged) and self._are_entities([label])

    def each(self, items: Sequence[Any], first: int) -> list[Any]:
        """Samples with their texts and their spans. Any others stay as they are."""
        # A sample without entities does not show the task, and must still be read like the others.
        labels = [self._parts(item)[1] for item in items if not self._task]
        if any(map(is_list, labels)) and tasks.allowed(labels) == (tasks.ENTITIES,):
            self._task = tasks.ENTITIES
        return [self._sample(item, row) for row, item in enumerate(items, first)]

    def _sample(self, item: Any, row: int) -> Any:
        if isinstance(item, Mapping):
            batch = {key: [value] for key, value in item.items()}
            if (made := self.batch(batch, row)) is not batch:
                return {key: column[0] for key, column in made.items()}
        elif are_words(item) and self._task == tasks.ENTITIES:
            return " ".join(item)
        elif isinstance(item, tuple | list) and len(item) == 2:
            texts, labels = self.batch(([item[0]], [item[1]]), row)
            return texts[0], labels[0]
        return item

    def batch(self, item: Any, first: int = 0) -> Any:
        """As `each`, for a batch. `first` is the position of its first sample, for messages."""
        words, labels = self._parts(item)
        if self._task != tasks.ENTITIES and not self._are_entities(labels):
            return item
        is_table = isinstance(item, Mapping) or samples.is_frame(item)
        texts = list(item["text"]) if is_table and samples.are_raw(item.get("text")) else None
        key = self._label_key(item) if is_table else None
        if _are_lists_of_words(words) and (texts is None or has_tags(labels)):
            if labels is None and not is_table and any(" " in x for row in words for x in row):
                return item  # Batches of texts.
            texts, labels = _joined(list(words), labels, texts, first)
        elif texts is None:
            return item
        elif not self._task and key in LABEL_KEYS and not any(map(spans.entries, labels)):
            return item  # Empty lists may be those of tags, beside inputs that are lists.
        if not is_table:
            return texts if labels is None else (texts, labels)
        used = ("text", *WORD_KEYS, key)
        unused = (x for x in item if x not in used)
        made = {x: item[x] for x in unused if x in self._answers or not _is_ragged(item[x])}
        made |= {"text": texts} | ({} if labels is None else {"labels": parts.column(labels)})
        return type(item)(made, item.index) if samples.is_frame(item) else made

    def _label_key(self, table: Any) -> str | None:
        own = (x for x in (*LABEL_KEYS, *ENTITY_KEYS) if x in table and x not in self._answers)
        return next((key for key in own if is_list(table[key]) or key in LABEL_KEYS), None)

    def _parts(self, item: Any) -> tuple[Any, Any]:
        """What may be the words and the labels of a sample or a batch."""
        if isinstance(item, Mapping) or samples.is_frame(item):
            words = next((item[key] for key in (*WORD_KEYS, "text") if key in item), None)
            if (key := self._label_key(item)) is None:
                return words, None
            return words, _named(item[key], self._names[key]) if key in self._names else item[key]
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        if is_pair and not _are_lists_of_words(item):
            return item[0], item[1]
        is_tagged = is_pair and len(item[1]) and all(map(spans.is_tag, item[1]))
        return (item[0], item[1]) if is_tagged else (item, None)

    def _are_entities(self, labels: Any) -> bool:
        if self._task not in (None, tasks.ENTITIES) or not _is_ragged(labels):
            return False
        return tasks.ENTITIES in tasks.allowed(labels)


def _tag_names(described: Any) -> Sequence[str] | None:
    """A Hugging Face data set numbers its words' tags, and its features have their names."""
    names = getattr(getattr(described, "feature", None), "names", None)
    return names if names and "O" in names else None


def _in_memory(column: Any, of_labels: bool = False) -> Any:
    """A Hugging Face data set's column of words or of labels as a list, and no data set."""
    if not samples.is_a(column, "datasets.Column") or not hasattr(column.features, "feature"):
        return column
    if not of_labels and "string" not in getattr(column.features.feature, "dtype", ""):
        return column
    names = _tag_names(column.features)
    return _named(list(column), names) if names else list(column)


def _is_ragged(column: Any) -> bool:
    """Whether a column's first entry is a list, and not a row of an array."""
    of_objects = str(getattr(column, "dtype", "")) == "object" and column.ndim == 1
    is_column = of_objects or isinstance(column, list | tuple)
    return is_column and spans.entries(next(iter(column), None)) is not None


def _are_lists_of_words(column: Any) -> bool:
    return _is_ragged(column) and all(map(are_words, column))


def has_tags(labels: Any) -> bool:
    """Whether any of the `labels` is a list of words' tags."""
    rows = rows_of(labels) or ()
    return any(not spans.fields(x) for label in rows for x in spans.entries(label) or ())


def _named(tags: Any, names: Sequence[str]) -> Any:
    if is_list(tags):
        return [_named(tag, names) for tag in as_list(tags)]
    return names[tags] if isinstance(tags, int) and 0 <= tags < len(names) else tags


def _joined(
    words: list[Any], labels: Any, texts: list[Any] | None, first: int
) -> tuple[list[str], Any]:
    rows = [None] * len(words) if labels is None else rows_of(labels) or ()
    checks.one_each(rows, len(words), of="texts")
    found = []
    for row, label in enumerate(rows):
        try:
            found.append(text_of(words[row], label, texts[row] if texts else None))
        except ArgumentError as error:
            raise ArgumentError(f"Sample {first + row}: ", error) from None
    return [text for text, _ in found], None if labels is None else [x for _, x in found]
