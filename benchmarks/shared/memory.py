"""Measures the memory that a step needs, apart from mapped files."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STATUS = Path("/proc/self/status")


def anonymous_bytes() -> int:
    """The process's resident memory that no file backs: Linux's `RssAnon`."""
    return 1024 * int(STATUS.read_text().partition("RssAnon:")[2].split()[0])


@contextmanager
def reported(step: str) -> Iterator[None]:
    """Prints the block's CPU time and, on Linux, the whole process's peak, sampled every 10 ms."""
    samples: list[int] = []
    done = threading.Event()

    def sample() -> None:
        while STATUS.exists() and not done.is_set():
            samples.append(anonymous_bytes())
            done.wait(0.01)

    sampler, start = threading.Thread(target=sample), time.process_time()
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    peak = f", peak memory {max(samples) / 1e9:.2f} GB without mapped files" if samples else ""
    print(f"{step}: {time.process_time() - start:.0f} s of CPU time{peak}", flush=True)
