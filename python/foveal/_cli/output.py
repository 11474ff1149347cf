"""Results go to standard output; notes and progress to standard error."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Wide enough that no table is wrapped when it goes to a file or a pipe.
_UNLIMITED_WIDTH = 1000


def note(text: str) -> None:
    print(text, file=sys.stderr)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # No refresh thread: it would take the interpreter from the calls being timed.
    return Progress(
        console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    )


def number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def print_table(
    labels: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]
) -> None:
    """`labels` head the columns of text, on the left, and `figures` those of numbers."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in labels:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    Console(width=width, markup=False).print(table)


def _without_nan(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def replaces_text(json_file: Path | None) -> bool:
    return json_file == Path("-")


def write_json(json_file: Path | None, results: object) -> None:
    """JSON has no NaN or infinity, so they are written as strings."""
    text = json.dumps(_without_nan(results), indent=2)
    if replaces_text(json_file):
        print(text)
    elif json_file:
        json_file.write_text(text + "\n", encoding="utf-8")
