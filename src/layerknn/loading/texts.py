"""Tokenises texts, and pairs of them, within a model's limits."""

from collections.abc import Callable
from typing import Any

from layerknn.errors import Error, warn
from layerknn.loading.models import Loaded
from layerknn.loading.settings import Settings

USUAL_MAX_LENGTH = 512


def tokenizing(tokenizer: Any, loaded: Loaded, settings: Settings, pool: str) -> Callable[..., Any]:
    """A function of a list of texts, and perhaps a list of their second texts."""
    config = getattr(loaded.native, "config", None)
    if hasattr(config, "get_text_config"):  # A model of texts and images has a part for each.
        config = config.get_text_config()  # type: ignore[union-attr]
    if tokenizer.pad_token is None:  # Decoders are often saved without one.
        padding = getattr(config, "pad_token_id", None)
        tokenizer.pad_token_id = tokenizer.eos_token_id if padding is None else padding
    if config is not None and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    expected = loaded.model.expected()
    shapes = expected.shapes.values() if expected.declared else ()
    fixed = next((shape[0] for shape in shapes if shape), None)
    if fixed and settings.max_length not in (None, fixed):
        raise Error(f"The model takes exactly {fixed} tokens. Leave out --max-length.")
    positions = _positions(loaded.native, config)
    options = {
        "max_length": fixed or _max_length(tokenizer, positions, settings.max_length),
        # A flattened layer has the same width in every batch only if the texts have one length.
        "padding": "max_length" if fixed or pool == "flatten" else True,
    }
    # A model cannot run on no tokens at all.
    nothing = "" if tokenizer("")["input_ids"] else tokenizer.pad_token

    def tokenize(texts: list[str], pairs: list[str] | None = None) -> Any:
        texts = [text if text.strip() else nothing for text in texts]
        tokens = tokenizer(texts, pairs, truncation=True, return_tensors="np", **options)
        if any(encoding.overflowing for encoding in tokens.encodings or ()):
            warn(f"Some texts are cut to {options['max_length']} tokens.")
        return tokens

    return tokenize


def _positions(native: Any, config: Any) -> int:
    """How many tokens have a position. Some models start counting after the padding's index."""
    positions = getattr(config, "max_position_embeddings", 0)
    for name, module in native.named_modules() if hasattr(native, "named_modules") else ():
        padding = getattr(module, "padding_idx", None)
        if "position" in name and padding is not None and len(module.weight) == positions:
            return positions - padding - 1
    return positions


def _max_length(tokenizer: Any, positions: int, chosen: int | None) -> int:
    # A tokenizer that has no limit gives a huge number, and XLNet gives −1 positions.
    stated = tokenizer.model_max_length
    limit = min(stated, positions) if positions > 0 else stated
    if chosen and chosen > limit:
        raise Error(f"The model takes at most {limit} tokens. Lower --max-length, or leave it out.")
    return chosen or (limit if stated < 10**9 else min(limit, USUAL_MAX_LENGTH))
