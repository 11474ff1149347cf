"""`attention` and `explain`. Validation and choice live in the core; this only moves tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, overload

import torch
from torch import Tensor

from foveal import _autograd, _core, _direct, _operators
from foveal._errors import InvalidArgumentError, UnsupportedError
from foveal._options import Options, Precision, Tensors, Values, check_call, sort_arguments
from foveal._quantized import (
    Quantized,
    QuantizedKey,
    QuantizedQuery,
    QuantizedValue,
    hide_missing_keys,
)
from foveal._tensors import check_tensors, outside_graphs

if TYPE_CHECKING:
    from typing_extensions import Unpack

Query: TypeAlias = Tensor | QuantizedQuery
Key: TypeAlias = Tensor | QuantizedKey
Value: TypeAlias = Tensor | QuantizedValue
Draw: TypeAlias = Callable[[Tensor, torch.Generator | None], Tensor]


@overload
def attention(
    q: Query, k: Key, v: Value, *, return_lse: Literal[False] = ..., **options: Unpack[Options]
) -> Tensor: ...


@overload
def attention(
    q: Query, k: Key, v: Value, *, return_lse: Literal[True], **options: Unpack[Options]
) -> tuple[Tensor, Tensor]: ...


@overload
def attention(
    q: Query, k: Key, v: Value, *, return_lse: bool, **options: Unpack[Options]
) -> Tensor | tuple[Tensor, Tensor]: ...


def attention(
    q: Query, k: Key, v: Value, *, return_lse: bool = False, **options: Unpack[Options]
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale * q @ k.mT) @ v, on the tensors' device and its current stream.

    Every option is off unless given. Both results are differentiable, once, in q, k, v, bias,
    sinks and a dense additive mask.

    Args:
        q: [batch, heads, queries, dim]. Strided views are read in place.
        k: [batch, kv_heads, keys, dim]. Query head h reads head h // (heads // kv_heads).
        v: [batch, kv_heads, keys, value_dim]. Any of the three may come from `foveal.quantize`; the
            default precision is then the strictest that they allow.
        precision: A promise about error; the fastest kernel that keeps it runs. "exact", the
            default, keeps the input type; "balanced" allows 8 bits in q @ k.mT, "fast" in both
            products.
        scale: 1 / sqrt(dim) if None.
        causal: With "top_left" the first query sees the first key alone; with "bottom_right"
            the last query sees every key. True is accepted where the two agree.
        diagonal: The line from which causal, window and ALiBi are measured: a corner, or an
            integer n that puts query i level with key i + n.
        window: (left, right): the keys seen before and after the diagonal. None is no limit.
        mask: Boolean (true keeps) or added to the scores; broadcasts to
            [batch, heads, queries, keys]. Or a `BlockMask` or a `PreparedMask`.
        key_lengths: [sequences] integers: the keys in use, from the start of each.
        cu_seqlens: [sequences + 1] integers: where each of the sequences packed into a batch of 1
            starts. A pair gives the queries' and the keys' own.
        bias: Added to the scores, and broadcast as a mask is.
        bias_before_scale: Adds the bias to q @ k.mT instead, before scale and softcap.
        alibi_slopes: [heads] or [sequences, heads]: subtracts slope * distance from the diagonal.
        softcap: Scaled scores become softcap * tanh(score / softcap).
        sinks: [heads] or [sequences, heads]: one more score in each row, with no value.
        q_scale, k_scale, v_scale: For FP8 inputs and codes, the factor that gives their true
            values: a single element, [heads] or [sequences, heads].
        dropout: The chance that a weight is dropped, after the softmax. The others are divided by
            1 - dropout.
        dropout_state: int64 [2] on q's device: the seed and the offset that decide what is dropped.
            If None, they are drawn from `generator`, or from the device's default generator.
        deterministic: Whether the backward pass must give the same bits on every run. None follows
            `torch.use_deterministic_algorithms`.
        return_lse: Also return the natural log-sum-exp of the scaled scores, as float32
            [batch, heads, queries].
        out: Where to write the result. It may be q, and may overlap no other input.
        out_dtype: The result's type. By default q's, or bfloat16 for FP8 inputs.
        kernel: Forces a kernel by the name that `explain` gives it.
        workspace_limit: The most bytes of scratch memory. A call that would need more runs a few
            batch items or K/V heads at a time, with the same results.
        key_starts: [sequences] integers: the keys that come before each sequence's first.
        cache_index: [sequences] integers: the row of page_table that each sequence reads, or
            without one the batch item of k and v.
        page_table: [rows, columns] integers. With it k and v are [pages, kv_heads, page size, dim],
            and key j of a row lies in the page that column j // page size names.
        k_coefficients, v_coefficients: For a k or v of codes (FP8, int8, or int32 with eight 4-bit
            codes in each): its first three axes, then a scale and a shift for each group of
            channels, in 16 bits. A channel is code * scale + shift.

    Returns:
        The output, or (output, lse). A query that sees no key gives 0, and an lse of -inf.

    Raises:
        InvalidArgumentError: The arguments do not fit together.
        UnsupportedError: No kernel can run the call here, or compute a gradient that is needed.
        BackendError: The CUDA driver or NVRTC is missing, or failed.
    """
    operands: dict[str, Any] = {"q": q, "k": k, "v": v}
    tensors, values = sort_arguments(operands, return_lse, options)
    if isinstance(k, Quantized) or isinstance(v, Quantized) or isinstance(q, Quantized):
        out, lse = attend_staged(tensors, values)
        return out if lse is None else (out, lse)
    return attend(tensors, values, check_call(tensors, values))


@outside_graphs
def attend_staged(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    """For inference, with any of q, k and v quantised."""
    return _direct.attend(tensors, values, _take_staged(tensors, values, draw_dropout_state))


def _take_staged(tensors: dict[str, Any], values: Values, draw: Draw) -> dict[str, Quantized]:
    """Takes the quantised operands out of the tensors, and checks the rest of such a call."""
    staged = {name: tensors.pop(name) for name in "qkv" if isinstance(tensors[name], Quantized)}
    for name, operand in staged.items():
        if operand._name != name:
            raise InvalidArgumentError(
                f"attention: {name} is a {type(operand).__name__}. Pass it as {operand._name}."
            )
    check_tensors("attention with a quantised operand", tensors)
    for name, operand in staged.items():
        if operand._mask is not None and "mask_block" in values:
            raise UnsupportedError(
                f"attention: {name} was quantised under a mask, which cannot be joined to a block "
                "mask or a prepared one. Pass a plain mask, or quantise it without one."
            )
        hide_missing_keys(operand, (staged if "q" in staged else tensors)["q"].shape, tensors)
    values.setdefault("precision", "fast" if "v" in staged else "balanced")
    _settle_dropout(tensors, values, draw, staged["q"]._words if "q" in staged else tensors["q"])
    return staged


def attend(
    tensors: Tensors, values: Values, needs_gradients: bool
) -> Tensor | tuple[Tensor, Tensor]:
    """Runs a checked call by the cheapest route that serves it."""
    if "dropout" in values or "generator" in values:
        _settle_dropout(
            tensors, values, draw_dropout_state, tensors["q" if "q" in tensors else "qkv"]
        )
    if _operators.are_needed(tensors):
        out, lse = _operators.attend(tensors, values)
    else:
        out, lse = (_autograd.attend if needs_gradients else _direct.attend)(tensors, values)
    return out if lse is None else (out, lse)


def draw_dropout_state(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """An ordinary random tensor, so graphs, checkpoints and compilers know how to treat it."""
    if generator is None:
        return torch.randint(2**62, (2,), device=like.device)
    _check_generator(like, generator)
    if torch._C._current_graph_task_id() != -1:
        raise UnsupportedError(
            "attention: checkpointing does not restore a generator of your own, so this repeated "
            "call would drop other weights than the first. Leave generator unset."
        )
    return torch.randint(2**62, (2,), device=like.device, generator=generator)


def _undrawn_dropout_state(like: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is not None:
        _check_generator(like, generator)
    return like.new_empty(2, dtype=torch.int64)


def _check_generator(like: Tensor, generator: object) -> None:
    if not isinstance(generator, torch.Generator) or generator.device.type != like.device.type:
        raise InvalidArgumentError(
            f"attention: generator is no torch.Generator for {like.device.type}. Pass one, or None."
        )


def _settle_dropout(tensors: Tensors, values: Values, draw: Draw, like: Tensor) -> None:
    """Puts a state in the generator's place."""
    generator = values.pop("generator", None)
    if "dropout_state" not in tensors:
        if values.get("dropout"):
            tensors["dropout_state"] = draw(like, generator)
    elif generator is not None:
        raise InvalidArgumentError(
            "attention: with dropout_state, generator would not be used. Pass only one of them."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Explanation:
    """What `explain` found. Print it for a table."""

    kernel: str | None
    """The kernel that would run, or None if none can."""
    precision: Precision | None
    """The precision in which it computes, which may be stricter than the one asked for."""
    reasons: Mapping[str, str]
    """For every other kernel, why it would not run."""

    def __str__(self) -> str:
        heading = f"{self.kernel} would run." if self.kernel else "No kernel can run this call."
        width = max(map(len, self.reasons), default=0) + 1
        rows = [f"  {name + ':':{width}} {reason}" for name, reason in self.reasons.items()]
        return "\n".join([heading, *rows])


def explain(
    q: Query, k: Key, v: Value, *, return_lse: bool = False, **options: Unpack[Options]
) -> Explanation:
    """The kernel that `attention` would run with these arguments, and why each other would not.

    Nothing is compiled or run. Invalid arguments raise as they do in `attention`.
    """
    operands: dict[str, Any] = {"q": q, "k": k, "v": v}
    tensors, values = sort_arguments(operands, return_lse, options)
    staged = None
    if any(isinstance(x, Quantized) for x in (q, k, v)):
        staged = _take_staged(tensors, values, _undrawn_dropout_state)
    else:
        if check_call(tensors, values):
            values |= _autograd.TRAINING
        _settle_dropout(tensors, values, _undrawn_dropout_state, tensors["q"])
    return explanation_of(_direct.call_of(tensors, values, staged).explain())


def explanation_of(found: _core.Explanation) -> Explanation:
    chosen = found.chosen
    return Explanation(
        kernel=chosen.kernel if chosen else None,
        precision=chosen.precision if chosen else None,
        reasons={verdict.kernel: verdict.reason for verdict in found.others},
    )
