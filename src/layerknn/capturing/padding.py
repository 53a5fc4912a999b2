"""Which tokens of a batch are padding. `xp` is the array library, `numpy` or `torch`."""

from typing import Any


def token_mask(named: dict[str, Any], inverted: str | None = None) -> Any:
    """Which tokens are real, (n, tokens), if one of the inputs `named` is a mask.

    A mask whose name ends in `inverted` marks the padding instead.
    """
    for name, values in named.items():
        if values.ndim == 2 and (
            name in ("attention_mask", "mask") or name.endswith("padding_mask")
        ):
            return values == 0 if inverted and name.endswith(inverted) else values != 0
    return None


def padded_right(xp: Any, named: dict[str, Any], mask: Any) -> dict[str, Any]:
    """The inputs with each sample's leading padding moved to its end.

    Hugging Face models count positions from the first column and look for [CLS] there, so padding
    on the left would change a text's vectors, and its prediction too.
    """
    count, length = mask.shape
    rows = xp.arange(count, device=mask.device)[:, None]
    columns = (xp.arange(length, device=mask.device) + (mask * 1).argmax(1)[:, None]) % length
    return {
        name: values[rows, columns] if values.shape[:2] == mask.shape else values
        for name, values in named.items()
    }
