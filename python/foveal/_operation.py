"""Runs an operation of the core on tensors that the caller has allocated."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor

from foveal import _core, _operators
from foveal._tensors import check_tensors, current_stream, dtype_name


class Operation:
    """A function of the core, and the operator through which compilers and tracers see it.

    `parameters` is the operator's schema. Its first is a tensor, and none has a default.
    """

    def __init__(self, name: str, parameters: str) -> None:
        self._function: _core.NamedFunction = getattr(_core, name)
        parsed = [parameter.split() for parameter in parameters.split(",")]
        self._names = [parameter for _, parameter in parsed]
        self._tensors = [parameter for kind, parameter in parsed if kind.startswith("Tensor")]
        self._written = [parameter for kind, parameter in parsed if "!" in kind]
        schema = re.sub(r"\s+", " ", f"({parameters.strip()}) -> ()")
        _operators.define(name, schema, self._run_operator, lambda *_: None)
        self._operator = getattr(torch.ops.foveal, name).default
        self._name = name

    def __call__(self, operation: str, **arguments: Any) -> None:
        """An argument that is left out is None."""
        tensors = {name: x for name in self._tensors if (x := arguments.get(name)) is not None}
        check_tensors(operation, tensors)
        if _operators.are_needed(tensors):
            self._operator(*[arguments.get(name) for name in self._names])
        else:
            self._run(operation, arguments)

    def _run_operator(self, *arguments: Any) -> None:
        self._run(self._name, dict(zip(self._names, arguments, strict=True)))

    def _run(self, operation: str, arguments: dict[str, Any]) -> None:
        leader: Tensor = arguments[self._names[0]]
        workspaces = []

        def allocate(size: int) -> int:
            workspaces.append(leader.new_empty(size, dtype=torch.uint8))
            return workspaces[-1].data_ptr()

        fields = {
            name: x if name in self._tensors else _plain(x)
            for name, x in arguments.items()
            if x is not None
        }
        resources = (torch.get_num_threads(), current_stream(leader), allocate)
        self._function(operation, fields, resources)
        written = [x for name in self._written if (x := arguments.get(name)) is not None]
        torch.autograd.graph.increment_version(written)


def _plain(value: object) -> object:
    return dtype_name(value) if isinstance(value, torch.dtype) else value
