"""What operators take and return."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from foveal._errors import InvalidArgumentError
from foveal.compat.xformers.ops.fmha._biases import AttentionBias, LowerTriangularMask, dense_part
from foveal.compat.xformers.ops.fmha._block_biases import Blocks

if TYPE_CHECKING:
    from foveal.compat.xformers.ops.fmha._operator_bases import AttentionBwOpBase


@dataclasses.dataclass(eq=False)
class Inputs:
    """The tensors are [batch, tokens, dim], with heads before dim, or with groups and heads."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Tensor | AttentionBias | None = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return float(self.query.shape[-1] ** -0.5) if self.scale is None else self.scale

    @property
    def nbytes(self) -> int:
        """Of the tensors' storages, each counted once."""
        tensors = [x for n, x in vars(self).items() if isinstance(x, Tensor) and n != "attn_bias"]
        storages = [x.untyped_storage() for x in tensors]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def get_output_dtype(self) -> torch.dtype:
        if self.output_dtype is not None:
            return self.output_dtype
        if self.is_partial and self.query.dtype != torch.float64:
            return torch.float32
        return torch.bfloat16 if self.query.dtype.itemsize == 1 else self.query.dtype

    def get_qkv_in_bmghk(self) -> tuple[Tensor, Tensor, Tensor]:
        index = (slice(None), slice(None), *[None] * (5 - self.query.ndim))
        return self.query[index], self.key[index], self.value[index]

    def normalize_bmhk(self) -> tuple[int, ...]:
        """Gives three-axis tensors a head, in place. Returns the output's shape as it was."""
        coded = self.value.dtype == torch.int32
        shape = (*self.query.shape[:-1], (self.query if coded else self.value).shape[-1])
        if self.query.ndim == 3:
            self.query, self.key, self.value = (
                x[:, :, None] for x in (self.query, self.key, self.value)
            )
            if isinstance(self.attn_bias, Tensor):
                self.attn_bias = self.attn_bias[:, None]
        return shape

    def validate_inputs(self) -> None:
        self._validate_arguments()
        self._validate_devices()

    def _validate_devices(self) -> None:
        """The core refuses these too, so a call of it need only ask once it has failed."""
        if not self.query.device == self.key.device == self.value.device:
            self._reject("their devices differ", "Move them to one")
        bias = self.attn_bias
        if isinstance(bias, Blocks) and (device := bias.q_seqinfo.seqstart.device) != self.device:
            self._reject(f"the bias is on {device}", "Pass attn_bias.to(query.device)")

    def _validate_arguments(self) -> None:
        q, k, v = self.query, self.key, self.value
        if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
            raise InvalidArgumentError("attention: query, key or value is no tensor. Pass three.")
        queries, keys, values = tuple(q.shape), tuple(k.shape), tuple(v.shape)
        dtype = k.dtype
        coded = dtype is torch.int32
        if not 3 <= len(queries) == len(keys) <= 5:
            self._reject("their axes do not fit", "Pass 3, 4 or 5 axes, the same for all")
        if dtype is not v.dtype or (dtype is not q.dtype and not coded):
            self._reject("their types differ", "Pass one type, or int32 for key and value")
        alike = keys == values and queries[2:] == keys[2:]
        if queries[0] != keys[0] or (
            not alike
            and (
                keys[:-1] != values[:-1]
                or queries[2:-1] != keys[2:-1]
                or keys[-1] != (values if coded else queries)[-1]
            )
        ):
            self._reject("their shapes differ", "Nothing broadcasts: for fewer K/V heads, expand()")
        if not 0 <= self.p <= 1:
            raise InvalidArgumentError(f"attention: p is {self.p}. Pass a chance, from 0 to 1.")
        if self.attn_bias is not None and type(self.attn_bias) is not LowerTriangularMask:
            self._validate_bias(queries, keys[1])

    def _validate_bias(self, queries: tuple[int, ...], keys: int) -> None:
        bias = self.attn_bias
        if len(queries) == 3 and not isinstance(bias, Tensor):
            self._reject(f"a {type(bias).__name__} needs heads", "Pass [batch, tokens, heads, dim]")
        if isinstance(bias, Blocks):
            if queries[0] != 1:
                self._reject("a block mask needs a batch of 1", "View them as [1, all tokens, ...]")
            bias._check_within(queries[1], keys)
        elif (dense := dense_part(bias)) is not None:
            scores = (queries[0], *queries[2:-1], queries[1], keys)
            if dense.shape != scores:
                self._reject(f"the bias is {list(dense.shape)}", f"expand() it to {list(scores)}")

    def _reject(self, cause: str, way_out: str) -> NoReturn:
        named = {"query": self.query, "key": self.key, "value": self.value}
        facts = ", ".join(
            f"{n} is {list(x.shape)} {x.dtype} on {x.device}" for n, x in named.items()
        )
        raise InvalidArgumentError(f"attention: {facts}; {cause}. {way_out}.")


@dataclasses.dataclass(eq=False)
class InputsFp8(Inputs):
    """For int32 keys and values that hold four E4M3 codes in each word.

    Each row has a word of its own, with a float16 scale in its low half and a shift in its high.
    """

    k_fp8_scale_shift: Tensor | None = None
    v_fp8_scale_shift: Tensor | None = None


@dataclasses.dataclass(eq=False)
class Context:
    """What a forward operator leaves for a backward one."""

    lse: Tensor
    out: Tensor
    op_bw: type[AttentionBwOpBase] | None = None
    """With dropout, the only operator that can read `rng_state`."""
    rng_state: Any = None
    qkv_share_storage: bool = False

    def get_padded_lse(self, pad_to: int, force_pad_inf: bool = False) -> Tensor:
        """With +inf up to a multiple of `pad_to`; if forced, from the last query on."""
        rows = self.lse.shape[-1]
        lse = self.lse[..., : self.out.shape[1]] if force_pad_inf else self.lse
        padding = rows + -rows % pad_to - lse.shape[-1]
        return torch.nn.functional.pad(lse, (0, padding), value=math.inf)


@dataclasses.dataclass(eq=False)
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None
