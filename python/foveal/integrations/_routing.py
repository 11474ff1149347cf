"""Turns PyTorch's SDPA calls into foveal's, in one thread."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from foveal._errors import InvalidArgumentError
from foveal._modules import RunningModule, modules_of
from foveal._options import Precision
from foveal._plan import Choice, plan_of, precisions_for
from foveal._tensors import may_be_checkpointed, outside_graphs
from foveal.integrations import _calls

_SDPA = torch._C._nn.scaled_dot_product_attention


class SdpaMode(TorchFunctionMode):
    """Hands each SDPA call of this thread to `attend`."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any
    ) -> Tensor:
        raise NotImplementedError

    def __torch_function__(
        self,
        func: Any,
        kinds: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is _SDPA:
            func = self.attend
        elif func is functional.multi_head_attention_forward:
            func = _with_sdpa(func, self.attend)
        return func(*args, **(kwargs or {}))


@outside_graphs
def _with_sdpa(function: Any, sdpa: Callable[..., Tensor]) -> Callable[..., Any]:
    """A mode is off while it runs a function of PyTorch's, and so would miss the call inside."""
    names = function.__globals__ | {"scaled_dot_product_attention": sdpa}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


class Router(SdpaMode):
    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision = precision

    def precision(self) -> Precision:
        return self._precision

    def takes(self, *arguments: Any, **keywords: Any) -> bool:
        return True

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any
    ) -> Tensor:
        call: Any = (query, key, value, *arguments)
        if _calls.suits_foveal(query, value) and self.takes(*call, **keywords):
            return _calls.sdpa(self.precision(), *call, **keywords)
        return _SDPA(*call, **keywords)


class _ScopedRouter(Router):
    def __init__(self, default: Precision, layers: RunningModule[Precision] | None) -> None:
        super().__init__(default)
        self._layers = layers

    def precision(self) -> Precision:
        return self._precision if self._layers is None else self._layers.label(self._precision)

    def takes(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *arguments: Any,
        **keywords: Any,
    ) -> bool:
        """A checkpoint repeats a call outside the scope, where PyTorch runs it. The two must save
        the same tensors, and drop the same weights."""
        if not torch.is_grad_enabled():  # As in the first pass of a reentrant one.
            return dropout_p == 0
        return torch.compiler.is_dynamo_compiling() or not may_be_checkpointed()


@contextlib.contextmanager
def route_sdpa(precision: Choice = "exact", model: object = None) -> Iterator[None]:
    """Inside it, foveal runs this thread's calls of `scaled_dot_product_attention`.

    Scopes nest, and one also serves as a decorator.

    Args:
        precision: A precision, a `PrecisionPlan` or the path of one.
        model: The module or pipeline whose layers the plan names.
    """
    plan, layers = plan_of(precision), None
    if plan.layers:
        if model is None:
            raise InvalidArgumentError("route_sdpa: the plan names layers. Pass their model too.")
        modules = modules_of(model)
        layers = RunningModule(modules, precisions_for(plan, modules))
    with _ScopedRouter(plan.default, layers):
        yield


class RoutedForward:
    """Takes the place of a module's `forward`, so that a checkpoint's second call is routed too."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward)
        self.forward = forward
        self.precision: Precision | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.precision is None:
            return self.forward(*arguments, **keywords)
        with Router(self.precision):
            return self.forward(*arguments, **keywords)
