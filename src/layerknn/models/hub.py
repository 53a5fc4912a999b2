"""Loads models from the Hugging Face hub or a folder, never with their own code."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.core.errors import Either, Error, require, some


@contextmanager
def loading(what: str, remedy: str = "Check the name.") -> Iterator[None]:
    """Libraries and users' functions raise anything, and none of it is a fault of ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {error}".strip().rstrip(".")
        if "trust_remote_code" in said:
            said = "it needs code of its own, which layerknn never runs"
            raise Error(
                f"Cannot load {what} ({said}). If you trust that code, load the model ",
                Either("yourself.", "in a function: module:function."),
            ) from error
        raise Error(f"Cannot load {what} ({said}). {remedy}") from error


def load(kind: str, name: str, what: str, **options: Any) -> Any:
    """What the class `kind` of transformers loads from `name`."""
    require("torch", "transformers")
    transformers = require("transformers", "transformers")
    with loading(f'the {what} "{name}"'):
        source = getattr(transformers, kind)
        if "Model" not in kind:
            return source.from_pretrained(name, trust_remote_code=False, **options)
        with _quiet(transformers.logging):
            model, report = source.from_pretrained(
                name, trust_remote_code=False, dtype="float32", output_loading_info=True
            )
    # These are not used, and many checkpoints lack them.
    unused = ("pooler.", "masked_spec_embed", "mask_token")
    if missing := sorted(x for x in report["missing_keys"] if not any(y in x for y in unused)):
        raise Error(f'The {what} "{name}" has no weights for {some(missing, 3)}. Choose another.')
    return model


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def tokenizer(name: str) -> Any:
    """The tokenizer in `name`."""
    found = load("AutoTokenizer", name, "tokenizer of")
    # Without its files, a tokenizer loads all the same, and knows no word.
    if len(found) <= len(found.all_special_tokens):
        raise Error(f'"{name}" has no tokenizer. Save the tokenizer beside the model.')
    return found


def settings(name: str, file: str) -> Any:
    """The content of a JSON file beside the model, or None."""
    path = file_of(name, file)
    return json.loads(path.read_bytes()) if path else None


def file_of(name: str, file: str) -> Path | None:
    """A file beside the model, if it has one of that name."""
    utils = require("transformers", "transformers").utils
    path = utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def alike(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Groups of positions with like `lengths`, each of which fits in `room` when padded."""
    group: list[int] = []
    for position in np.argsort(lengths, kind="stable").tolist():
        if group and (len(group) + 1) * lengths[position] > room:
            yield group
            group = []
        group.append(position)
    yield group
