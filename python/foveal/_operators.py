"""The `torch.library` operators through which compilers, tracers and subclasses see a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal import _direct
from foveal._errors import InvalidArgumentError
from foveal._options import Tensors, Values, is_pair
from foveal._quantizer_calls import QUANTIZERS

# Saved programs hold calls to this schema, so a new argument goes last and has a default. Numbers
# are Scalars, which may be symbolic and reach the core's checks with the type that they had.
_OPTIONS = """
    Tensor? mask=None, Tensor? bias=None, Tensor? key_lengths=None, Tensor? cu_seqlens_q=None,
    Tensor? cu_seqlens_k=None, Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? q_scale=None,
    Tensor? k_scale=None, Tensor? v_scale=None, str? precision=None, Scalar? scale=None,
    bool? causal=None, str? causal_corner=None, Scalar? diagonal=None, str? diagonal_corner=None,
    Scalar? window_left=None, Scalar? window_right=None, Scalar? mask_block_queries=None,
    Scalar? mask_block_keys=None, bool? bias_before_scale=None, Scalar? softcap=None,
    bool? return_lse=None, ScalarType? out_dtype=None, str? kernel_name=None,
    Tensor? mask_summary=None, Scalar? dropout=None, Tensor? dropout_state=None,
    bool? deterministic=None, bool? with_backward=None, Scalar? workspace_limit=None,
    bool? whole_heads=None, bool? unsplit_keys=None, bool? merged=None, str? axes=None
"""
_CACHE_OPTIONS = """
    Tensor? key_starts=None, Tensor? cache_index=None, Tensor? page_table=None,
    Tensor? k_coefficients=None, Tensor? v_coefficients=None
"""

# Where these values go if they are strings. A schema has no unions, and Inductor has an argument of
# its own called `kernel`.
_STRINGS = {"causal": "causal_corner", "diagonal": "diagonal_corner", "kernel": "kernel_name"}
# The schema would take None for a default, and a number for a bool.
_PLAIN: dict[str, type | tuple[type, ...]] = {
    "precision": str,
    "causal": (bool, str),
    "return_lse": bool,
    "bias_before_scale": bool,
}
_PAIRS = {
    "window": ("window_left", "window_right"),
    "mask_block": ("mask_block_queries", "mask_block_keys"),
}

_LIBRARY = torch.library.Library("foveal", "DEF")
# The output's layout follows q's, so a compiler may not choose another for q.
_KEEP_STRIDES = torch.Tag.needs_exact_strides
_PARAMETER_NAMES: dict[str, list[str]] = {}
_PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])


def are_needed(tensors: Tensors) -> bool:
    """Whether anything watches or redefines operators. If not, the dispatcher only costs time."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors.values()))
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def attend(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    arguments = {**tensors, **flatten(values)}
    if "out" in arguments:
        # By position: Dynamo takes a keyword `out` for one of PyTorch's, and wants it contiguous.
        q, k, v, out = [arguments.pop(name) for name in ("q", "k", "v", "out")]
        lse = torch.ops.foveal.attention_into.default(q, k, v, out, **arguments)
    elif "k" not in arguments:
        q, kv, qkv = [arguments.pop(name, None) for name in ("q", "kv", "qkv")]
        out, lse = torch.ops.foveal.attention_packed.default(q, kv, qkv, **arguments)
    else:
        out, lse = torch.ops.foveal.attention.default(**arguments)
    return out, lse if values.get("return_lse") else None


def backward(tensors: Tensors, values: Values, wanted: Sequence[str]) -> list[Tensor]:
    """The operator returns new tensors, which are then copied to any that the caller gave."""
    arguments = {**tensors, **flatten(values), "wanted": " ".join(wanted)}
    targets = [arguments.pop(f"grad_{name}", None) for name in wanted]
    for name, target in zip(wanted, targets, strict=True):
        if target is None:
            continue
        dtype = arguments.setdefault("gradient_dtype", target.dtype)
        if target.shape != tensors[name].shape or target.dtype != dtype:
            raise InvalidArgumentError(
                f"attention_backward: grad_{name} does not fit. Give it the shape of {name}, and "
                "the type of the other gradients."
            )
    gradients = torch.ops.foveal.attention_backward.default(**arguments)
    return [x if to is None else to.copy_(x) for x, to in zip(gradients, targets, strict=True)]


def merge(
    outputs: list[Tensor], lses: list[Tensor], out_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.foveal.merge.default(outputs, lses, out_dtype)
    return out, lse


def merge_backward(
    outputs: list[Tensor], lses: list[Tensor], grad_out: Tensor, grad_lse: Tensor
) -> list[Tensor]:
    return list(torch.ops.foveal.merge_backward.default(outputs, lses, grad_out, grad_lse))


def prepare_mask(mask: Tensor, block_queries: int, block_keys: int) -> tuple[Tensor, Tensor]:
    copy, summary = torch.ops.foveal.prepare_mask.default(mask, block_queries, block_keys)
    return copy, summary


def flatten(values: Values) -> Values:
    flat = {}
    for name, value in values.items():
        if name in _PLAIN and not isinstance(value, _PLAIN[name]):
            raise InvalidArgumentError(f"attention: {name} is {value}. Pass one of its values.")
        if value is None:
            continue
        if name in _STRINGS and isinstance(value, str):
            flat[_STRINGS[name]] = value
        elif name not in _PAIRS:
            flat[name] = value
        elif is_pair(value):
            flat[_PAIRS[name][0]], flat[_PAIRS[name][1]] = value
        else:
            raise InvalidArgumentError(f"attention: {name} is {value}. Pass a pair.")
    return flat


def parse(operator: str, given: Sequence[Any]) -> tuple[Tensors, Values]:
    """The call that an attention operator's arguments stand for."""
    # Trailing defaults are left out.
    arguments = dict(zip(_PARAMETER_NAMES[operator], given, strict=False))
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    values = {name: x for name, x in arguments.items() if x is not None and name not in tensors}
    for name, argument in _STRINGS.items():
        if argument in values:
            values[name] = values.pop(argument)
    for name, (first, second) in _PAIRS.items():
        if first in values or second in values:
            values[name] = (values.pop(first, None), values.pop(second, None))
    return tensors, values


def fake_attend(tensors: Tensors, values: Values) -> tuple[Tensor, Tensor | None]:
    """The core's `output_like` on symbolic sizes. The core validates the call when it runs."""
    tensors, axes = _direct.unpacked(tensors, values), values.get("axes", "bhtd")
    q, v, out = tensors["q"], tensors["v"], tensors.get("out")
    if q.ndim != len(axes) or v.ndim != len(axes):
        raise InvalidArgumentError(
            "attention: q and v need four axes. View them as [batch, heads, tokens, dim]."
        )
    if out is None:
        heads_inside_tokens = axes == "bhtd" and q.stride(1) != 0 and q.stride(1) < q.stride(2)
        out = torch.empty_permuted(
            (*q.shape[:-1], v.shape[-1] * (8 if v.dtype == torch.int32 else 1)),
            (0, 2, 1, 3) if heads_inside_tokens else tuple(range(q.ndim)),
            dtype=values.get("out_dtype", torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype),
            device=q.device,
        )
    rows = [q.shape[axes.index(axis)] if axis in axes else 1 for axis in "bht"]
    if "g" in axes:
        rows[1] *= q.shape[2]
    return out, q.new_empty(rows, dtype=torch.float32) if values.get("return_lse") else None


def _fake_prepare_mask(mask: Tensor, block_queries: int, block_keys: int) -> tuple[Tensor, Tensor]:
    """The core's `mask_summary_for` on symbolic sizes."""
    if mask.ndim > 4 or not all(
        isinstance(x, (int, torch.SymInt)) for x in (block_queries, block_keys)
    ):
        raise InvalidArgumentError(
            "prepare_mask: a mask has four axes at most, and block_size holds two integers."
        )

    def tiles(elements: int, block: int, tile: int) -> int | torch.SymInt:
        tokens = torch.sym_min(elements * torch.sym_max(block, 1), 2**30)
        return 1 if elements == 1 else (tokens + tile - 1) // tile

    copy = _direct.compact_copy(mask)
    batch, heads, rows, columns = (1,) * (4 - copy.ndim) + tuple(copy.shape)
    bit_bytes = 16 * rows if mask.is_cuda and mask.dtype == torch.bool else 0
    key_tiles = batch * heads * tiles(columns, block_keys, 128)
    summary_bytes = key_tiles * (bit_bytes + tiles(rows, block_queries, 64))
    return copy, mask.new_empty((summary_bytes + 15) // 16 * 4, dtype=torch.int32)


def lse_or_empty(out: Tensor, lse: Tensor | None) -> Tensor:
    """Without `return_lse`, the log-sum-exp that an operator returns is empty."""
    return out.new_empty(0, dtype=torch.float32) if lse is None else lse


def register_autograd(name: str, differentiate: Callable[..., Any]) -> None:
    """`differentiate` gives the operator's results, or None if no argument needs a gradient."""
    operator = getattr(torch.ops.foveal, name).default

    def run(*arguments: Any) -> Any:
        if (results := differentiate(*arguments)) is not None:
            return results
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    _LIBRARY.impl(name, run, "Autograd")


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, _KEEP_STRIDES))
    operator = getattr(torch.ops.foveal, name).default
    torch.library.register_kernel(operator, None, run, lib=_LIBRARY)
    torch.library.register_fake(operator, fake, lib=_LIBRARY)


def schema_with_options(name: str, operands: str, returns: str) -> str:
    cache_options = "" if "page_table" in operands else f"{_CACHE_OPTIONS},"
    parameters = " ".join(f"{operands}, {cache_options} {_OPTIONS}".split())
    _PARAMETER_NAMES[name] = [x.split()[1].partition("=")[0] for x in parameters.split(",")]
    return f"({parameters}) -> {returns}"


def _define_attention(name: str, operands: str, returns: str) -> None:
    def kernel(route: Callable[..., tuple[Tensor, Tensor | None]]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
            tensors, values = parse(name, arguments)
            out, lse = route(tensors, values)
            return lse_or_empty(out, lse) if "out" in tensors else (out, lse_or_empty(out, lse))

        return run

    schema = schema_with_options(name, operands, returns)
    define(name, schema, kernel(_direct.attend), kernel(fake_attend))


def _define_backward(name: str) -> None:
    """It returns a gradient for each name in `wanted`, where spaces part them."""
    operands = """
        Tensor grad_out, Tensor output, Tensor lse, str wanted, Tensor? grad_lse=None,
        Tensor? q=None, Tensor? k=None, Tensor? v=None, Tensor? kv=None, Tensor? qkv=None,
        ScalarType? gradient_dtype=None, str? backward_kernel=None
    """.strip()

    def kernel(route: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        def run(*arguments: Any) -> list[Tensor]:
            tensors, values = parse(name, arguments)
            return route(tensors, values, values.pop("wanted").split())

        return run

    schema = schema_with_options(name, operands, "Tensor[]")
    define(name, schema, kernel(_direct.backward), kernel(_direct.new_gradients))


_define_attention("attention", "Tensor q, Tensor k, Tensor v", "(Tensor, Tensor)")
_define_attention("attention_into", "Tensor q, Tensor k, Tensor v, Tensor(a!) out", "Tensor")
_define_attention("attention_packed", "Tensor? q, Tensor? kv, Tensor? qkv", "(Tensor, Tensor)")
_define_backward("attention_backward")
define(
    "merge",
    "(Tensor[] outputs, Tensor[] lses, ScalarType? out_dtype=None) -> (Tensor, Tensor)",
    _direct.merge,
    _direct.new_merged,
)
define(
    "merge_backward",
    "(Tensor[] outputs, Tensor[] lses, Tensor grad_out, Tensor grad_lse) -> Tensor[]",
    _direct.merge_backward,
    _direct.new_merge_gradients,
)
# The copy is made inside: an exported program does not guard strides, so a traced slice of an
# expanded example would drop the rows of a later mask.
define(
    "prepare_mask",
    "(Tensor mask, Scalar block_queries, Scalar block_keys) -> (Tensor, Tensor)",
    _direct.prepare_mask,
    _fake_prepare_mask,
)
for _name, _quantizer in QUANTIZERS.items():
    define(_name, f"({_quantizer.schema}) -> Tensor[]", _quantizer.run, _quantizer.allocate)
