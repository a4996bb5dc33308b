"""Showing a run's progress: a live bar on a terminal, and a line a round anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn

from umbel.common.terminal import write_line

Show = Callable[[Mapping[str, float]], None]


def headline(row: Mapping[str, Any], part: str, two_classes: bool) -> list[str]:
    """The scores worth a glance. With two classes, accuracy alone often says little."""
    forms = {"accuracy": "accuracy {:.2%}", "rmse": "RMSE {:.4g}", "r2": "R2 {:.3f}"}
    forms |= {"balanced_accuracy": "balanced {:.2%}", "auc": "AUC {:.3f}"} if two_classes else {}
    cells = ((form, row.get(f"{part}_{name}", "")) for name, form in forms.items())
    return [form.format(float(cell)) for form, cell in cells if cell != ""]


@contextmanager
def show_progress(rounds_done: int, rounds: int, two_classes: bool) -> Iterator[Show]:
    """Yield a function to call with each row of metrics."""
    console, started = Console(), time.monotonic()
    latest: dict[str, float] = {}

    def figures(row: Mapping[str, float]) -> list[str]:
        pace = (time.monotonic() - started) / (row["round"] - rounds_done)
        left = timedelta(seconds=round(pace * (rounds - row["round"])))
        accuracy = headline(row, "test", two_classes)
        up, down = decimal(int(row["bytes_up"])), decimal(int(row["bytes_down"]))
        accuracy += [f"sparsity {row['sparsity']:.1%}"] if "sparsity" in row else []
        return [*accuracy, f"up {up}", f"down {down}", f"{left} left"]

    def print_line(row: Mapping[str, float]) -> None:
        loss = [f"loss {row['train_loss']:.4f}"] if "train_loss" in row else []
        write_line(sys.stdout, "  ".join([f"round {row['round']}/{rounds}", *loss, *figures(row)]))

    if not console.is_terminal or console.is_dumb_terminal:
        yield print_line
        return
    counter = TextColumn("round {task.completed}/{task.total}")
    with Progress(counter, BarColumn(), TextColumn("{task.description}"), console=console) as bar:
        task = bar.add_task("", total=rounds, completed=rounds_done)

        def update(row: Mapping[str, float]) -> None:
            latest.update(row)
            bar.update(task, completed=row["round"], description="  ".join(figures(latest)))

        yield update
