"""A transformer's states for the words of texts of any length, read in overlapping windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from layerknn.core.errors import ArgumentError
from layerknn.core.outputs import Words
from layerknn.core.samples import SampleError
from layerknn.models import hub
from layerknn.models.calling import evaluating
from layerknn.models.pieces import LONGEST_CHARACTERS
from layerknn.models.pretrained import TOKENS_AT_ONCE
from layerknn.models.texts import TOKENIZING

# A CPU pays for each token of padding, and little for one more pass. For a GPU it is the reverse.
CPU_PADDING = 48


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
        for group in hub.alike(lengths, TOKENS_AT_ONCE, padding):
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
