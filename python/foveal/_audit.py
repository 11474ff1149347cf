"""`audit`: what each precision costs and gains in each attention layer of a running model."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from foveal._attention import attention, explain
from foveal._audit_report import Audit, Measurement
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._kernel_choice import forced_kernel
from foveal._meters import Run, wall_ms
from foveal._modules import RunningModule, modules_of
from foveal._options import PRECISIONS, Precision
from foveal._sampled_reference import reference_rows
from foveal._sdpa import translate
from foveal.integrations import _calls
from foveal.integrations._routing import SdpaMode

DEFAULT_ROWS = 128
_ROUNDS = 3


@contextlib.contextmanager
def audit(model: object, *, rows: int = DEFAULT_ROWS, every: int = 1) -> Iterator[Audit]:
    """Measures the attention calls that this thread makes inside it. Their results do not change.

    Args:
        model: A module or a diffusers pipeline. It gives the layers their names.
        rows: The queries of each head that are compared with float64.
        every: Measures a layer's first call, and then one in so many.
    """
    modules = modules_of(model)
    running = RunningModule[str | None](modules, {name: name for name in modules})
    auditor = Auditor(rows, every)

    def observe(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> None:
        if (layer := running.label(None)) is not None:
            auditor.observe(layer, q, k, v, options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_observing(observe))
        if "torch._dynamo" in sys.modules:  # A compiled graph would hide its calls.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_Watcher(observe))
        yield auditor.report
    if not auditor.report.layers:
        raise UnsupportedError(
            "audit: the model made no attention call that foveal could take over. Run it inside "
            "the block, on SDPA or one of foveal's integrations, and on a GPU in 16 bits."
        )


@contextlib.contextmanager
def _observing(observer: _calls.Observer | None) -> Iterator[None]:
    token = _calls.OBSERVER.set(observer)
    try:
        yield
    finally:
        _calls.OBSERVER.reset(token)


class _Watcher(SdpaMode):
    def __init__(self, observe: _calls.Observer) -> None:
        super().__init__()
        self._observe = observe

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *arguments: Any, **keywords: Any
    ) -> Tensor:
        def observe(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            self._observe(q, k, v, options)
            return q.new_empty((*q.shape[:3], v.shape[3]))

        if _calls.suits_foveal(query, value):
            with torch.no_grad():
                translate(observe, "exact", query, key, value, *arguments, **keywords)
        with _observing(None):  # An outer route_sdpa would report it again.
            return torch.nn.functional.scaled_dot_product_attention(
                query, key, value, *arguments, **keywords
            )


class Auditor:
    def __init__(self, rows: int = DEFAULT_ROWS, every: int = 1) -> None:
        for name, count in (("rows", rows), ("every", every)):
            if type(count) is not int or count < 1:
                raise InvalidArgumentError(f"audit: {name} is {count!r}. Pass an integer above 0.")
        self.report = Audit()
        self._rows, self._every = rows, every
        self._calls: dict[str, int] = {}
        self._generator = torch.Generator().manual_seed(0)

    def observe(
        self, layer: str, q: Tensor, k: Tensor, v: Tensor, options: Mapping[str, Any]
    ) -> None:
        reads_codes = any(options.get(f"{name}_coefficients") is not None for name in "kv")
        if reads_codes or q.numel() == 0 or k.numel() == 0:
            return
        earlier, self._calls[layer] = self._calls.get(layer, 0), self._calls.get(layer, 0) + 1
        if earlier % self._every != 0:
            return
        kept = {name: x for name, x in options.items() if name not in ("dropout", "precision")}
        # With a mode on, each call would go through the dispatcher, and take longer.
        with (
            torch.no_grad(),
            torch._C.DisableTorchFunction(),
            torch.autocast(q.device.type, enabled=False),
        ):
            self.report._add(layer, self._measure(q, k, v, kept))

    def _measure(
        self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> dict[Precision, Measurement]:
        rows = torch.randperm(q.shape[2], generator=self._generator, device="cpu")[: self._rows]
        rows = rows.to(q.device)
        expected = reference_rows(q, k, v, rows, options)
        errors, planned = {}, {}
        calls: dict[str | None, Run] = {}
        for precision in PRECISIONS:
            own: Any = options | {"precision": precision}
            call = functools.partial(attention, q, k, v, **own)
            planned[precision] = explain(q, k, v, **own).kernel
            calls.setdefault(planned[precision], call)
            try:  # The planner would quantise a longer call, so the error must be of that.
                kernel: str | None = forced_kernel(q, k, v, own)
            except UnsupportedError:
                kernel = planned[precision]
            distance = float((call(kernel=kernel)[:, :, rows] - expected).norm())
            error = 100 * distance / max(float(expected.norm()), sys.float_info.min)
            errors[precision] = (math.inf if math.isnan(error) else error, str(kernel))
        times = _shortest_times(calls, q.device.type)
        return {
            precision: Measurement(error, times[planned[precision]], kernel)
            for precision, (error, kernel) in errors.items()
        }


def _shortest_times(calls: Mapping[str | None, Run], device: str) -> dict[str | None, float]:
    """They take turns, so that a busy spell of the machine slows them alike."""
    rounds = [{name: wall_ms(x, device) for name, x in calls.items()} for _ in range(_ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in calls}
