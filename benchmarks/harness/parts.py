"""A benchmark's command line: the names of the parts to run."""

import argparse
from collections.abc import Callable


def run_parts(description: str | None, *functions: Callable[[], str]) -> None:
    parts = {part.__name__: part for part in functions}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    for name in chosen:
        print(parts[name](), flush=True)
