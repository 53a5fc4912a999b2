"""Measures `layerknn serve`, and prints Markdown tables. Each part takes a minute or two.

python -m benchmarks.serving --data DATA
"""

import argparse
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from benchmarks.shared import datasets

PARTS = ("throughput", "memory", "database")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=PARTS, help=", ".join(PARTS))
    datasets.add_data_option(parser)
    parser.add_argument(
        "--run",
        type=Path,
        help="a fitted run that names its Hugging Face model (default: MiniLM's)",
    )
    parser.add_argument("--seconds", type=float, default=5, help="the length of one turn")
    parser.add_argument("--requests", type=int, default=100_000, help="for memory")
    parser.add_argument("--postgres", action="store_true", help="for throughput: not on SQLite")
    arguments = parser.parse_args(argv)
    for part in arguments.parts:
        print(import_module(f"benchmarks.serving.{part}").report(arguments), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
