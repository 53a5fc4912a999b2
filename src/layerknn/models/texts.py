"""Tokenises texts, and pairs of them, within a model's limits."""

import threading
from typing import Any

from layerknn.core.errors import warn
from layerknn.models.networks.frameworks import Model

USUAL_TOKENS = 512
# A tokenizer keeps its settings for padding and truncation in state that threads would share.
TOKENIZING = threading.Lock()
# A tokenizer that has no limit gives a number above this one.
_NO_LIMIT = 10**9


class Tokenizing:
    """A function of a list of texts, and perhaps a list of their second texts.

    Args:
        most: The tokens to cut a text to. By default, as many as the model reads.
        announces: Whether cutting gets a warning.
    """

    def __init__(
        self, tokenizer: Any, model: Model, pool: str, most: int | None, announces: bool = True
    ) -> None:
        give_padding(tokenizer, model.native)
        self._tokenizer, self._announces = tokenizer, announces
        fixed = fixed_length(model)
        self._most = fixed or most_tokens(tokenizer, model.native, most)
        # A flattened layer has the same width in every batch only if the texts have one length.
        self._padding = "max_length" if fixed or pool == "flatten" else True
        # A model cannot run on no tokens at all.
        self._nothing = "" if tokenizer("")["input_ids"] else tokenizer.pad_token

    def __call__(self, texts: list[str], pairs: list[str] | None = None) -> Any:
        with TOKENIZING:
            tokens = self._tokenizer(
                [text if text.strip() else self._nothing for text in texts],
                pairs,
                truncation=True,
                max_length=self._most,
                padding=self._padding,
                return_tensors="np",
            )
        if self._announces and any(encoding.overflowing for encoding in tokens.encodings or ()):
            warn(f"Some texts are cut to {self._most} tokens.")
        return tokens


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
    positions = getattr(_config(native), "max_position_embeddings", None) or 0
    for name, module in native.named_modules() if hasattr(native, "named_modules") else ():
        padding = getattr(module, "padding_idx", None)
        # Some models start counting their positions after the padding's index.
        if "position" in name and padding is not None and len(module.weight) == positions:
            return min(most, positions - padding - 1)
    return min(most, positions) if positions > 0 else most  # XLNet has −1.


def _config(native: Any) -> Any:
    """A model of texts and images has a part for each."""
    config: Any = getattr(native, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config
