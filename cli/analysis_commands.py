"""Commands that study a run folder."""

import csv
import sys
from typing import Annotated

import typer

from umbel.cli import frame


def diversity(
    run: frame.Run,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Also of gradients, which needs the data here.")
    ] = False,
    device: frame.Device = "auto",
) -> None:
    """Write the gradient diversity of a run's kept rounds as CSV, in all its variants."""
    with frame.command("The table is not whole.", quiet=True):
        from umbel.analysis.diversity import COLUMNS, diversity_rows

        rows = [COLUMNS, *diversity_rows(run, gradients, device)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(rows)
