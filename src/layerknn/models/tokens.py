"""How a transformer reads texts within its limit of tokens: cut, or in overlapping windows."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from layerknn.core.errors import ArgumentError, warn
from layerknn.core.outputs import Words
from layerknn.core.samples import SampleError
from layerknn.models.callers import evaluating
from layerknn.models.networks.frameworks import Model
from layerknn.models.networks.padding import alike

USUAL_TOKENS = 512
# A tokenizer keeps its settings for padding and truncation in state that threads would share.
TOKENIZING = threading.Lock()
# A tokenizer that has no limit gives a number above this one.
_NO_LIMIT = 10**9
OwnTokens = Callable[..., Any]
TOKENS_AT_ONCE = 2_048
LONGEST_CHARACTERS = 250_000
# A CPU pays for each token of padding, and little for one more pass. For a GPU it is the reverse.
CPU_PADDING = 48


class Tokenizing:
    """A function of a list of texts, and perhaps a list of their second texts.

    Args:
        most: The tokens to cut a text to. By default, as many as the model reads.
        own: How the model's library tokenises one sample. It takes the tokenizer's options too.
    """

    def __init__(
        self, tokenizer: Any, model: Model, pool: str, most: int | None, own: OwnTokens | None
    ) -> None:
        give_padding(tokenizer, model.native)
        self._tokenizer, self._own = tokenizer, own
        fixed = fixed_length(model)
        self._most = fixed or most_tokens(tokenizer, model.native, most)
        # A flattened layer has the same width in every batch only if the texts have one length.
        self._padding = "max_length" if fixed or pool == "flatten" else True
        # What the library leaves whole stays so, as far as the network can take it.
        self._room = self._most if most or self._padding is not True else _positions(model.native)

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> Any:
        tokenizer, form = self._tokenizer, {"padding": self._padding, "return_tensors": "np"}
        with TOKENIZING:
            # A model cannot run on no tokens at all.
            texts = [
                x if x.strip() or tokenizer(x)["input_ids"] else tokenizer.pad_token for x in texts
            ]
            if self._own:
                rows = list(map(partial(self._row, self._own), texts, pairs or repeat(None)))
                length = None if self._padding is True else self._most
                return tokenizer.pad(rows, max_length=length, verbose=False, **form)
            tokens = tokenizer(texts, pairs, truncation=True, max_length=self._most, **form)
        if any(encoding.overflowing for encoding in tokens.encodings or ()):
            warn(f"Some texts are cut to {self._most} tokens.")
        return tokens

    @property
    def pads_to_longest(self) -> bool:
        """Whether a text's padding is a mere matter of the batch that it comes in."""
        return self._padding is True

    def _row(self, own: OwnTokens, text: str, pair: str | None) -> dict[str, list[int]]:
        tokens = own(text, pair, verbose=False)
        if self._room and tokens["input_ids"].shape[1] > self._room:
            warn(f"Some texts are cut to {self._room} tokens.")
            tokens = own(text, pair, truncation=True, max_length=self._room)
        return {name: values[0].tolist() for name, values in tokens.items()}


def give_padding(tokenizer: Any, native: Any) -> None:
    """Decoders are often saved without a token for padding, and then take one text at a time."""
    config = _config(native)
    padding = getattr(config, "pad_token_id", None)
    if tokenizer.pad_token is None:
        tokenizer.pad_token_id = tokenizer.eos_token_id if padding is None else padding
    if config is not None and padding is None:
        config.pad_token_id = tokenizer.pad_token_id


def fixed_length(model: Model) -> int | None:
    """The only number of tokens that the model takes, if it declares one."""
    expected = model.expected()
    shapes = expected.shapes.values() if expected.declared else ()
    return next((shape[0] for shape in shapes if shape), None)


def most_tokens(tokenizer: Any, native: Any, wanted: int | None = None) -> int:
    """How many tokens the model reads: those `wanted`, as far as it has positions for them."""
    stated = tokenizer.model_max_length
    most = min(stated, wanted or (stated if stated < _NO_LIMIT else USUAL_TOKENS))
    positions = _positions(native) or getattr(_config(native), "max_position_embeddings", None)
    return min(most, positions) if positions and positions > 0 else most  # XLNet has −1.


def _positions(native: Any) -> int | None:
    """How many tokens a model with a table of positions can take. Others take any number."""
    positions = getattr(_config(native), "max_position_embeddings", None) or 0
    for name, module in native.named_modules() if hasattr(native, "named_modules") else ():
        is_table = hasattr(module, "padding_idx") and ("position" in name or name.endswith("wpe"))
        if is_table and positions > 0:
            # Some models start counting their positions after the padding's index.
            shifted = (
                module.padding_idx is not None and len(getattr(module, "weight", ())) == positions
            )
            return positions - module.padding_idx - 1 if shifted else positions
    return None


def _config(native: Any) -> Any:
    """A model of texts and images has a part for each."""
    config: Any = getattr(native, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


class Tokens(NamedTuple):
    """What a transformer has made of some texts. Its arrays have a row for each token, then zeros.

    Attributes:
        states: Those of each depth that was asked for.
        logits: None if the model has no head.
        offsets: For each text, where its tokens start and end, (tokens, 2).
        leads: For each text, which tokens are only the space with which a word begins.
    """

    states: list[np.ndarray]
    logits: np.ndarray | None
    offsets: list[np.ndarray]
    leads: list[np.ndarray]

    def of_words(self, words: Words, with_space: bool = True) -> np.ndarray:
        """The row of each word's first piece and the one after its last, (2, words).

        Both are −1 for a word that the tokenizer drops. The first may be `with_space` a piece that
        is only the space before it, which is the one that has the word's tag in training.
        """
        found, row = [], 0
        texts = zip(words.split(words.spans), self.offsets, self.leads, strict=True)
        for spans, offsets, leads in texts:
            starts, ends = np.maximum.accumulate(offsets).T
            first = ends.searchsorted(spans[:, 0], side="right")
            stop = starts.searchsorted(spans[:, 1])
            led = np.r_[False, leads, False][first] & with_space
            found.append(np.where(first < stop, row + np.stack([first - led, stop]), -1))
            row += len(offsets)
        return np.hstack(found)


class _Window(NamedTuple):
    """The model's `inputs`, whose positions `kept` go to the `rows` of all tokens."""

    inputs: dict[str, list[int]]
    kept: slice
    rows: slice


@dataclass(frozen=True)
class Windows:
    """A Hugging Face `model` that reads the `most` tokens at once."""

    model: Any
    tokenizer: Any
    most: int

    def __post_init__(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise ArgumentError(
                "Entities need a fast Hugging Face tokenizer, which tells where each token is in "
                f"the text, and {type(self.tokenizer).__name__} is none. Give the model's own."
            )
        if self.most < self.tokenizer.num_special_tokens_to_add() + 4:
            raise ArgumentError(f"A window of {self.most} tokens is too short. Raise max_length.")

    def widths(self) -> list[int]:
        """Those of its hidden states, of which the first is the embeddings."""
        with TOKENIZING:
            inputs = dict(self.tokenizer("word"))
        return [x.shape[-1] for x in self._run([inputs]).hidden_states]

    def __call__(self, texts: Sequence[str], depths: Sequence[int]) -> Tokens:
        if (longest := max(map(len, texts))) > LONGEST_CHARACTERS:
            raise SampleError(
                f"A text has {longest:,} characters, and at most {LONGEST_CHARACTERS:,} are read. "
                "Split it into several."
            )
        with TOKENIZING:
            tokens = self.tokenizer(list(texts), return_offsets_mapping=True, verbose=False)
        every = tokens.pop("offset_mapping")
        windows, offsets, leads, total = list[_Window](), [], [], 0
        for row, text in enumerate(texts):
            own = [i for i, sequence in enumerate(tokens.sequence_ids(row)) if sequence is not None]
            body = slice(own[0], own[-1] + 1) if own else slice(0, 0)
            offsets.append(np.array(every[row][body], np.int64).reshape(-1, 2))
            pairs = zip(every[row][body], pairwise(tokens.word_ids(row)[body]), strict=False)
            leads.append(
                np.array([x == y and not text[a:b].strip() for (a, b), (x, y) in pairs], bool)
            )
            windows += self._windows({key: x[row] for key, x in tokens.items()}, body, total)
            total += body.stop - body.start
        *states, logits = self._states(windows, total, depths)
        return Tokens(states, logits, offsets, leads)

    def _windows(self, inputs: dict[str, Any], body: slice, row: int) -> Iterator[_Window]:
        """Each token is kept from a window in which it has context on both sides."""
        count = body.stop - body.start
        room = self.most - (len(inputs["input_ids"]) - count)
        margin, done = room // 8, 0
        while done < count:
            start = max(min(done - margin, count - room), 0)
            stop = min(start + room, count)
            until = count if stop == count else stop - margin
            inner = slice(body.start + start, body.start + stop)
            cut = {key: x[: body.start] + x[inner] + x[body.stop :] for key, x in inputs.items()}
            kept = slice(body.start + done - start, body.start + until - start)
            yield _Window(cut, kept, slice(row + done, row + until))
            done = until

    def _states(self, windows: list[_Window], total: int, depths: Sequence[int]) -> list[Any]:
        """Each depth's states of the `total` tokens, and last their logits or None."""
        # Even without any token, the widths have to be known.
        windows = windows or [_Window({"input_ids": [0]}, slice(0), slice(0))]
        lengths = [len(window.inputs["input_ids"]) for window in windows]
        padding = CPU_PADDING if self.model.device.type == "cpu" else TOKENS_AT_ONCE
        tables: list[Any] = [None] * (len(depths) + 1)
        for group in alike(lengths, TOKENS_AT_ONCE, padding):
            result = self._run([windows[index].inputs for index in group])
            found = [*(result.hidden_states[depth] for depth in depths), result.get("logits")]
            for place, tensor in enumerate(found[: len(depths) + ("logits" in result)]):
                values = tensor.float().cpu().numpy()
                if tables[place] is None:
                    tables[place] = np.zeros((total + 1, values.shape[-1]), np.float32)
                for index, own in zip(group, values, strict=True):
                    tables[place][windows[index].rows] = own[windows[index].kept]
        return tables

    def _run(self, rows: list[dict[str, list[int]]]) -> Any:
        """The padding is on the right, where it moves no token."""
        torch, length = import_module("torch"), max(len(row["input_ids"]) for row in rows)
        rows = [{**row, "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        inputs = {}
        for key in rows[0]:
            filler = (key == "input_ids" and self.tokenizer.pad_token_id) or 0
            padded = [row[key] + [filler] * (length - len(row[key])) for row in rows]
            inputs[key] = torch.tensor(padded, device=self.model.device)
        with evaluating(self.model):
            return self.model(**inputs, output_hidden_states=True, return_dict=True)
