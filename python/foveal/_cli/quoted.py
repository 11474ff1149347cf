"""Speeds of libraries that were measured elsewhere, for the plot of `foveal bench`."""

from __future__ import annotations

import argparse
import csv
import io
import math
from pathlib import Path

Speeds = dict[tuple[str, str], float]
"""TFLOPS, by library and shape."""


def read(name: str) -> Speeds:
    """The table has a row for each shape, and after the shapes a column for each library."""
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
        table = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text))]
    except (OSError, UnicodeError, csv.Error) as error:
        raise argparse.ArgumentTypeError(f"{name!r} is no readable CSV: {error}") from error
    header, *rows = [row for row in table if any(row)] or [[]]
    if len(header) < 2 or header[0].lower() != "shape":
        raise argparse.ArgumentTypeError(f"{name!r} must begin with: shape,LIBRARY,...")
    speeds: Speeds = {}
    for shape, *cells in rows:
        if any(cells[len(header) - 1 :]):
            raise argparse.ArgumentTypeError(f"in {name!r}, {shape} has more cells than the header")
        for library, cell in zip(header[1:], cells, strict=False):
            if cell:
                speeds[library, shape] = _speed(cell, f"in {name!r}, {library} on {shape}")
    return speeds


def _speed(cell: str, place: str) -> float:
    try:
        speed = float(cell)
    except ValueError:
        speed = math.nan
    if not 0 < speed < math.inf:
        raise argparse.ArgumentTypeError(f"{place} is {cell!r}. Give TFLOPS, or leave it empty")
    return speed
