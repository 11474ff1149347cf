"""`PrecisionPlan`, and its file."""

from __future__ import annotations

import dataclasses
import difflib
import json
import os
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import PRECISIONS, Precision

_FORMAT_VERSION = 1
_KEYS = ("version", "default", "layers")


@dataclasses.dataclass(frozen=True)
class PrecisionPlan:
    """A precision for each attention layer of a model. `foveal.audit` makes one."""

    layers: Mapping[str, Precision] = dataclasses.field(default_factory=dict)
    """By the names of `named_modules()`. A name covers the modules inside it that have no entry."""
    default: Precision = "exact"

    def __post_init__(self) -> None:
        if not isinstance(self.layers, Mapping) or not all(type(x) is str for x in self.layers):
            raise InvalidArgumentError(
                f'plan: "layers" is {self.layers!r}. Give it names, each with a precision.'
            )
        layers = {name: _precision(f'layer "{name}"', x) for name, x in self.layers.items()}
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "default", _precision('"default"', self.default))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> PrecisionPlan:
        """Reads what `save` wrote, or a person since edited. Letter case does not matter."""
        try:
            return cls(**_fields(json.loads(Path(path).read_bytes(), object_pairs_hook=_unique)))
        except (InvalidArgumentError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None
        except ValueError as error:
            raise InvalidArgumentError(f"{path}: plan: this is not JSON. {error}.") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        fields = {"version": _FORMAT_VERSION, "default": self.default, "layers": self.layers}
        Path(path).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


Choice: TypeAlias = Precision | PrecisionPlan | str | os.PathLike[str]


def plan_of(choice: Choice) -> PrecisionPlan:
    """From a precision, a plan or a plan's file."""
    if isinstance(choice, PrecisionPlan):
        return choice
    if choice in PRECISIONS:
        return PrecisionPlan(default=choice)
    if isinstance(choice, os.PathLike) or (isinstance(choice, str) and os.path.isfile(choice)):
        return PrecisionPlan.load(choice)
    raise InvalidArgumentError(
        f'precision is {choice!r}, and no file has that name. Pass "exact", "balanced", "fast", '
        "a PrecisionPlan or the path of one."
    )


def named_precisions(plan: PrecisionPlan, names: Iterable[str]) -> dict[str, Precision]:
    """The plan's entries, spelled as a model with these modules spells them."""
    known = list(names)
    spellings = {_folded(name): name for name in known} | {name: name for name in known}
    found: dict[str, Precision] = {}
    for name, precision in plan.layers.items():
        own = spellings.get(name, spellings.get(_folded(name)))
        if own is None:
            guess = difflib.get_close_matches(name, known, 1)
            raise InvalidArgumentError(
                f'plan: the model has no layer "{name}". '
                + (f'The nearest is "{guess[0]}". ' if guess else "")
                + "Pass the model or pipeline that was audited, or correct the plan."
            )
        if own in found:
            raise InvalidArgumentError(f'plan: layer "{name}" is there twice. Keep one.')
        found[own] = precision
    return found


def precisions_for(plan: PrecisionPlan, names: Iterable[str]) -> dict[str, Precision]:
    """Of every module of a model."""
    known = list(names)
    named = {"": plan.default} | named_precisions(plan, known)

    def inherited(name: str) -> Precision:
        return named.get(name) or inherited(name.rpartition(".")[0])

    return {name: inherited(name) for name in known}


def _folded(text: str) -> str:
    return text.strip().casefold()


def _precision(key: str, value: object) -> Precision:
    if isinstance(value, str) and _folded(value) in PRECISIONS:
        return typing.cast(Precision, _folded(value))
    raise InvalidArgumentError(f'plan: {key} is {value!r}. Make it "exact", "balanced" or "fast".')


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise InvalidArgumentError(f'plan: "{key}" is there twice. Keep one.')
        fields[key] = value
    return fields


def _fields(document: object) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise InvalidArgumentError('plan: it is no JSON object. Start from {"version": 1}.')
    fields = _unique((_folded(key), value) for key, value in document.items())
    version = fields.pop("version", None)
    if type(version) not in (int, float) or version < 1 or version % 1 != 0:
        found = "missing" if version is None else repr(version)
        raise InvalidArgumentError(f'plan: "version" is {found}. Make it {_FORMAT_VERSION}.')
    if version > _FORMAT_VERSION:
        raise UnsupportedError(
            f'plan: "version" is {version}, but this release reads up to {_FORMAT_VERSION}. '
            "Update foveal."
        )
    for key in fields.keys() - _KEYS:
        raise InvalidArgumentError(f'plan: "{key}" is no key. Use only {", ".join(_KEYS)}.')
    return fields
