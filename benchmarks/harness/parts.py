"""A benchmark's command line: the names of the parts to run."""

import argparse
from collections.abc import Callable, Collection


def parse_parts(parser: argparse.ArgumentParser, names: Collection[str]) -> argparse.Namespace:
    """The parser's own options, and the chosen names as `parts`."""
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"no part {unknown.pop()!r}; choose from {', '.join(names)}")
    options.parts = options.parts or list(names)
    return options


def run_parts(description: str | None, *functions: Callable[[], str]) -> None:
    parts = {part.__name__: part for part in functions}
    for name in parse_parts(argparse.ArgumentParser(description=description), parts).parts:
        print(parts[name](), flush=True)
