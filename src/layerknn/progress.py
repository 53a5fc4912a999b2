"""Progress bars for long work."""

from tqdm import tqdm


def progress(description: str, total: int | None, unit: str = "samples") -> tqdm:
    """A bar with the time left, on standard error. It appears only once work has taken 2 s.

    The environment variable `TQDM_DISABLE=1` turns it off.
    """
    return tqdm(desc=description, total=total, unit=f" {unit}", delay=2, mininterval=1)
