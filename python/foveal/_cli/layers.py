"""The operands of a model's attention layers: generated, saved, loaded and run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import foveal
from foveal import _yardstick
from foveal._cli.arguments import CommandError
from foveal._kernel_choice import forced_kernel
from foveal._options import Precision


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool

    def reference(self) -> Tensor:
        return _yardstick.reference(self.q, self.k, self.v, scale=self.scale, causal=self.causal)[0]

    def call(self, precision: Precision | None) -> tuple[str, Callable[[], Tensor]]:
        """The name of a kernel of exactly this precision, or of SDPA for None, and its call."""
        q, k, v = self.q, self.k, self.v
        if precision is None:
            return "PyTorch's choice", functools.partial(
                torch.nn.functional.scaled_dot_product_attention,
                q,
                k,
                v,
                scale=self.scale,
                is_causal=self.causal,
                enable_gqa=q.shape[1] != k.shape[1],
            )
        kernel = forced_kernel(q, k, v, {"precision": precision, "causal": self.causal})
        return kernel, lambda: foveal.attention(
            q, k, v, scale=self.scale, causal=self.causal, precision=precision, kernel=kernel
        )


def generate(device: str) -> list[Layer]:
    layers = []
    for kind in _yardstick.KINDS:
        q, k, v = (x.to(device) for x in _yardstick.inputs(kind, heads=2, queries=768, keys=4096))
        layers.append(Layer(kind, q, k, v, scale=q.shape[3] ** -0.5, causal=False))
    return layers


def save(layers: Sequence[Layer], path: Path) -> None:
    from safetensors.torch import save_file

    tensors = {}
    for layer in layers:
        fields = {
            "q": layer.q,
            "k": layer.k,
            "v": layer.v,
            "scale": torch.tensor(layer.scale, dtype=torch.float64),
            "causal": torch.tensor(layer.causal),
        }
        for field, x in fields.items():
            tensors[f"{layer.name}.{field}"] = x.cpu().clone(memory_format=torch.contiguous_format)
    save_file(tensors, path)


def load(path: Path, device: str) -> list[Layer]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    def unusable(reason: object) -> CommandError:
        return CommandError(
            f"cannot read layers from {path}: {reason}. Each has LAYER.q, LAYER.k and LAYER.v, as "
            "`foveal demo --save-layers` writes them."
        )

    def layer(prefix: str) -> Layer:
        q, k, v = (tensors[prefix + field].to(device) for field in "qkv")
        scale = tensors.get(prefix + "scale")
        causal = bool(tensors.get(prefix + "causal", False))
        foveal.explain(q, k, v, causal=causal)  # Raises if they do not fit together.
        name = prefix.removesuffix(".") or path.stem
        return Layer(name, q, k, v, q.shape[3] ** -0.5 if scale is None else float(scale), causal)

    try:
        tensors = load_file(path)
        layers = [layer(key[:-1]) for key in sorted(tensors) if key.rpartition(".")[2] == "q"]
    except (OSError, SafetensorError, RuntimeError, foveal.InvalidArgumentError) as error:
        raise unusable(error) from error
    except KeyError as error:
        raise unusable(f"it has no tensor {error}") from error
    if not layers:
        raise unusable("it has no tensor named LAYER.q")
    return layers
