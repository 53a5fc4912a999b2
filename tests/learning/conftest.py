from tests.journal.conftest import day, fitted, random, run  # noqa: F401
