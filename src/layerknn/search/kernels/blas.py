"""Keeps NumPy's matrix products from starting threads of their own beside ours."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from threadpoolctl import ThreadpoolController

from layerknn.core.process import shared

_BLAS = ThreadpoolController().select(user_api="blas")


def one_thread() -> AbstractContextManager[None]:
    """Holds BLAS to one thread while any of ours multiplies. The setting is the whole process's."""
    return shared("blas", _limited)


@contextmanager
def _limited() -> Iterator[None]:
    """`ThreadpoolController.limit` describes every library first, which a small call would feel."""
    before = [(library, library.num_threads) for library in _BLAS.lib_controllers]
    before = [(library, threads) for library, threads in before if threads != 1]
    for library, _ in before:
        library.set_num_threads(1)
    try:
        yield
    finally:
        for library, threads in before:
            library.set_num_threads(threads)
