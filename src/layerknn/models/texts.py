"""Tokenises texts, and pairs of them, within a model's limits."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

from layerknn.core.errors import warn
from layerknn.models.networks.frameworks import Model

USUAL_TOKENS = 512
# A tokenizer keeps its settings for padding and truncation in state that threads would share.
TOKENIZING = threading.Lock()
# A tokenizer that has no limit gives a number above this one.
_NO_LIMIT = 10**9
OwnTokens = Callable[..., Any]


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
