"""Markdown tables."""

from collections.abc import Iterable, Sequence

ABSENT = "-"


def markdown(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], note: str) -> str:
    """Nothing, if there are no rows."""
    body = [f"| {' | '.join(row)} |" for row in rows]
    head = [f"## {title}", "", f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join([*head, *body, "", note, ""]) if body else ""


def verdict(target: str, met: bool) -> str:
    return f"{target}: {'met' if met else 'MISSED'}"


def gigabytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB"
