"""Keeps NumPy's matrix products from starting threads of their own beside ours."""

from contextlib import AbstractContextManager

from threadpoolctl import ThreadpoolController

from layerknn.core.process import shared

_BLAS = ThreadpoolController().select(user_api="blas")


def one_thread() -> AbstractContextManager[None]:
    """Holds BLAS to one thread while any of ours multiplies. The setting is the whole process's."""
    return shared("blas", lambda: _BLAS.limit(limits=1))
