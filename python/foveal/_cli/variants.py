"""The table of calls that `foveal precompile` prepares for."""

from __future__ import annotations

import csv
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from foveal._cli.arguments import CommandError

_LARGEST_NUMBER = 2**31 - 1
_DELIMITERS = ",;\t"
# With a space, since a spreadsheet writes #N/A for a value that it lacks.
_COMMENT = re.compile(r"^ *#+( .*)?$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Variant:
    """A row. The columns have these names; docs/command-line.md explains them."""

    dim: int
    value_dim: int | None = None
    dtype: str = "bfloat16"
    precision: str = "fast"
    backward: bool = False
    heads: int = 8
    kv_heads: int | None = None
    queries: int = 4096
    keys: int | None = None
    mask: str = "none"
    window: bool = False
    cu_seqlens: bool = False
    key_lengths: bool = False
    bias: bool = False
    alibi: bool = False
    softcap: bool = False
    sinks: bool = False
    dropout: bool = False
    deterministic: bool = False
    page_size: int | None = None


DEFAULT_TABLE = {
    f"{dtype} with head dim {dim}": Variant(dim, dtype=dtype, backward=True)
    for dim in (40, 64, 80, 96, 128)
    for dtype in ("float16", "bfloat16")
}


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 10 or not 0 < int(text) <= _LARGEST_NUMBER:
        raise ValueError("a whole number above 0, in digits alone")
    return int(text)


def _one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(f"{', '.join(words[:-1])} or {words[-1]}")
        return text

    return parse


def _flag(text: str) -> bool:
    return _one_of("yes", "no", "true", "false", "1", "0")(text) in ("yes", "true", "1")


_PARSERS: dict[str, Callable[[str], object]] = {
    field.name: _flag if field.type == "bool" else _count for field in dataclasses.fields(Variant)
} | {
    "dtype": _one_of("float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"),
    "precision": _one_of("exact", "balanced", "fast"),
    "mask": _one_of("none", "keys", "boolean", "additive"),
}


def _rows(path: Path) -> list[tuple[str, list[str]]]:
    """Those that are neither empty nor a comment, each with its place."""
    try:
        # Emptied, so that the lines keep their numbers.
        text = _COMMENT.sub("", path.read_text(encoding="utf-8-sig"))
        reader = csv.reader(
            text.split("\n"), delimiter=max(_DELIMITERS, key=text.count), strict=True
        )
        rows = [(reader.line_num, [cell.strip().lower() for cell in row]) for row in reader]
    except (UnicodeError, csv.Error) as error:
        raise CommandError(f"{path} cannot be read: {error}. Save it as CSV in UTF-8.") from None
    return [(f"{path}, line {line}", row) for line, row in rows if any(row)]


def _check_header(place: str, header: list[str]) -> None:
    for name in filter(None, header):
        if name not in _PARSERS:
            raise CommandError(
                f"{place}: there is no column {name!r}. The first row names some of "
                f"{', '.join(_PARSERS)}. Start a comment with '# '."
            )
        if header.count(name) > 1:
            raise CommandError(f"{place}: the column {name} comes twice. Remove one.")


def _variant(place: str, header: list[str], row: list[str]) -> Variant:
    fields = {}
    for index, text in enumerate(row):
        name = header[index] if index < len(header) else ""
        if text and not name:
            raise CommandError(f"{place}: {text!r} is in a column without a name.")
        try:
            if text:
                fields[name] = _PARSERS[name](text)
        except ValueError as expected:
            raise CommandError(f"{place}: {name} is {text!r}. Write {expected}.") from None
    if "dim" not in fields:
        raise CommandError(f"{place}: there is no dim. Each row needs its head dim.")
    return Variant(**fields)  # type: ignore[arg-type]


def read_table(path: Path) -> dict[str, Variant]:
    """By their places in the file."""
    rows = _rows(path)
    if rows:
        _check_header(*rows[0])
    if len(rows) < 2:
        raise CommandError(f"{path} has no variants. Write a row of columns, and a row for each.")
    return {place: _variant(place, rows[0][1], row) for place, row in rows[1:]}
