"""Loads models from the Hugging Face hub or a folder, never with their own code, and feeds them."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from layerknn.classifiers import media
from layerknn.errors import Error, require, some

USUAL_TOKENS = 512
# A tokenizer keeps its settings for padding and truncation in state that threads would share.
TOKENIZING = threading.Lock()
# The convolutions of wav2vec2 and its kin need this much, and attention grows with the square.
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 30


@contextmanager
def loading(name: str, what: str) -> Iterator[None]:
    """Libraries raise anything while they load, and none of it is a fault of ours."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        said = f"{type(error).__name__}: {error}".strip().rstrip(".")
        if "trust_remote_code" in said:
            said = "it needs code of its own, which layerknn never runs"
        raise Error(f'Cannot load the {what} "{name}" ({said}). Check the name.') from error


def load(kind: str, name: str, what: str, **options: Any) -> Any:
    """What the class `kind` of transformers loads from `name`."""
    require("torch", "transformers")
    transformers = require("transformers", "transformers")
    with loading(name, what):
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
    utils = require("transformers", "transformers").utils
    path = utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else None


def most_tokens(tokenizer: Any, config: Any) -> int:
    """How many tokens the model reads."""
    if tokenizer.model_max_length < 10**9:  # One that has no limit gives a huge number.
        usual, reserved = tokenizer.model_max_length, 0
    else:
        usual, reserved = USUAL_TOKENS, 2  # RoBERTa keeps two of its positions for itself.
    positions = getattr(config, "max_position_embeddings", None) or 0
    return min(usual, positions - reserved) if positions > 0 else usual


def alike(lengths: Sequence[int], room: int) -> Iterator[list[int]]:
    """Groups of positions with like `lengths`, each of which fits in `room` when padded."""
    group: list[int] = []
    for position in np.argsort(lengths, kind="stable").tolist():
        if group and (len(group) + 1) * lengths[position] > room:
            yield group
            group = []
        group.append(position)
    yield group


def heard(model: Any, extractor: Any, sample: Any) -> tuple[Any, list[np.ndarray]]:
    """An audio model's result for one sound, and each hidden state's mean over the sound.

    One at a time, because padding changes the result of many such models.
    """
    rate = extractor.sampling_rate
    values = media.resampled(sample, rate)[: LONGEST_SECONDS * rate]
    values = np.pad(values, (0, max(0, int(SHORTEST_SECONDS * rate) - len(values))))
    inputs = extractor(values, sampling_rate=rate, return_tensors="pt")
    result = model(**inputs.to(model.device, dtype=model.dtype), output_hidden_states=True)
    # Whisper pads every sound to `n_samples`, and the silence would drown a short one.
    share = len(values) / getattr(extractor, "n_samples", len(values))
    states = [x[0, : max(1, round(share * x.shape[1]))] for x in result.hidden_states]
    return result, [state.float().mean(0).cpu().numpy() for state in states]
