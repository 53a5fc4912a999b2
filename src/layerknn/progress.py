"""Progress bars for long work."""

from typing import Any

from tqdm import tqdm


def progress(
    description: str, total: int | None, unit: str = "samples", hidden: bool = False
) -> tqdm:
    """A bar with the time left, on standard error. It appears only once work has taken 2 s.

    The environment variable `TQDM_DISABLE=1` turns it off.
    """
    options: dict[str, Any] = {"disable": True} if hidden else {"delay": 2, "mininterval": 1}
    return tqdm(desc=description, total=total, unit=f" {unit}", **options)
