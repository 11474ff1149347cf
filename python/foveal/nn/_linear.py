"""The linear layers. Outside `fp8_autocast` they compute what their torch.nn counterparts do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from foveal._errors import InvalidArgumentError
from foveal._tensors import outside_graphs
from foveal.distributed._agreement import Description, agree
from foveal.nn._checkpointing import unseen_by_selection
from foveal.nn._module import HISTORY_LENGTH, Fp8Module, check_history_length, output_dtype
from foveal.nn._parallel import Parallel, Split
from foveal.nn._products import project
from foveal.nn._recipe import Recipe

Model = TypeVar("Model", bound=torch.nn.Module)
Device = torch.device | str | None


class Linear(Fp8Module, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight may be split across ranks.

    Args:
        history_length: How many steps delayed scaling looks back.
        parallel: "column" gives each rank a share of the outputs, and "row" of the inputs.
        group: Those ranks: a process group or a mesh with one axis. By default, all.
        sequence_parallel: Whether the ranks share out the first axis of a column-parallel layer's
            input and of a row-parallel one's output. Otherwise each holds those whole.
    """

    _SLOTS = (2, 1)
    _split: Split | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        history_length: int = HISTORY_LENGTH,
        parallel: Parallel | None = None,
        group: Any = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._start_scaling(history_length)
        if parallel is None:
            if group is not None or sequence_parallel:
                raise InvalidArgumentError("Linear: group and sequence_parallel need parallel.")
            return
        shared = out_features if parallel == "column" else in_features
        self._split = split = Split.of(parallel, group, sequence_parallel, shared)
        self._reduce = split.team.raise_to_largest
        for name, whole in list(self.named_parameters()):
            own = split.share(name, whole.detach()).clone(memory_format=torch.contiguous_format)
            setattr(self, name, torch.nn.Parameter(own))

    def __getattr__(self, name: str) -> Any:
        """torch.distributed.checkpoint wants an attribute for each key of the state."""
        own = name.partition("_share_")[0]
        is_key = self._split is not None and name == self._split.key_for(own)
        return super().__getattr__(own if is_key else name)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self._split is None:
            super().reset_parameters()
            return
        sizes = (self.in_features, self.out_features, self.bias is not None)
        whole = torch.nn.Linear(*sizes, self.weight.device, self.weight.dtype)
        for name, x in whole.named_parameters():
            getattr(self, name).copy_(self._split.share(name, x))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._split is not None:
            for name, _ in self.named_parameters():
                destination[prefix + self._split.key_for(name)] = destination.pop(prefix + name)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """A parallel layer takes its own share, or cuts it from whole parameters."""
        shapes = {"weight": (self.out_features, self.in_features), "bias": (self.out_features,)}
        for name, shape in shapes.items():
            if self._split is None:
                break
            if (key := prefix + self._split.key_for(name)) in state_dict:
                state_dict[prefix + name] = state_dict.pop(key)
            elif getattr(state_dict.get(prefix + name), "shape", None) == shape:
                state_dict[prefix + name] = self._split.share(name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _forward_in_parallel(self, split: Split, recipe: Recipe | None, x: Tensor) -> Tensor:
        width = self.weight.shape[1]

        def describe() -> Description:
            self._check_inputs(width, {"input": x})
            ranks = len(split.team) if split.parallel == "row" else 1
            if split.sequence_parallel and (x.ndim < 2 or len(x) % ranks != 0):
                raise InvalidArgumentError(
                    f"Linear: input is {list(x.shape)}. Pass [tokens, ..., {width}], with tokens "
                    "that the ranks can share evenly."
                )
            needs = [torch.is_grad_enabled() and t.requires_grad for t in (x, *self.parameters())]
            return {
                "the input": [*x.shape, output_dtype(x)],
                "the layer": [*self.weight.shape, split.parallel, split.sequence_parallel],
                "needing gradients": needs,
                "inference mode": torch.is_inference_mode_enabled(),
                "which scales have started": [x.started for x in self._histories],
                "the recipe": recipe and [self.training, *dataclasses.astuple(recipe)],
            }, None

        agree("Linear", [split.team], describe)
        with unseen_by_selection():
            call = self._begin(recipe, width, input=x) if recipe else None
            return split.project(call, output_dtype(x), x, self.weight, self.bias)

    @outside_graphs
    def forward(self, input: Tensor) -> Tensor:
        recipe = self._recipe()
        if self._split is not None:
            return self._forward_in_parallel(self._split, recipe, input)
        if recipe is None:
            return functional.linear(input, self.weight, self.bias)
        with unseen_by_selection():
            call = self._begin(recipe, self.in_features, input=input)
            return project(call, input, [(self.weight, self.bias)])


class _AfterLayerNorm(Fp8Module):
    """In FP8 the children only hold the parameters, so hooks on them do not run."""

    _SEQUENTIAL: ClassVar[dict[str, str]]  # Each child's name in the counterpart.
    norm: torch.nn.LayerNorm

    @outside_graphs
    def forward(self, input: Tensor) -> Tensor:
        maps = [getattr(self, name) for name in self._SEQUENTIAL if name != "norm"]
        if (recipe := self._recipe()) is not None:
            with unseen_by_selection():
                call = self._begin(recipe, self.norm.normalized_shape[0], input=input)
                return project(call, input, [(x.weight, x.bias) for x in maps], self.norm)
        x: Tensor = maps[0](self.norm(input))
        for later in maps[1:]:
            x = later(functional.gelu(x, approximate="tanh"))
        return x

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        for name, index in self._SEQUENTIAL.items():
            for part in ("weight", "bias"):
                if (key := f"{prefix}{index}.{part}") in state_dict:
                    state_dict[f"{prefix}{name}.{part}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class LayerNormLinear(_AfterLayerNorm):
    """Its counterpart is Sequential(LayerNorm, Linear)."""

    _SLOTS = (2, 1)
    _SEQUENTIAL: ClassVar = {"norm": "0", "linear": "1"}

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-5,
        history_length: int = HISTORY_LENGTH,
    ) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(in_features, eps, bias=bias, device=device, dtype=dtype)
        self.linear = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        self._start_scaling(history_length)


class LayerNormMLP(_AfterLayerNorm):
    """Its counterpart is Sequential(LayerNorm, Linear, GELU("tanh"), Linear)."""

    _SLOTS = (4, 2)
    _SEQUENTIAL: ClassVar = {"norm": "0", "fc1": "1", "fc2": "3"}

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        eps: float = 1e-5,
        history_length: int = HISTORY_LENGTH,
    ) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(features, eps, bias=bias, device=device, dtype=dtype)
        self.fc1 = torch.nn.Linear(features, hidden_features, bias, device, dtype)
        self.fc2 = torch.nn.Linear(hidden_features, features, bias, device, dtype)
        self._start_scaling(history_length)


def convert(
    model: Model,
    keep: Callable[[str, torch.nn.Linear], bool] | None = None,
    *,
    history_length: int = HISTORY_LENGTH,
) -> Model:
    """Turns each `torch.nn.Linear` into a `Linear`, in place, and returns the model.

    Parameters, hooks and ties stay as they are. A subclass is left alone, since it may compute
    something else.

    Args:
        keep: Given a layer's name and the layer, says whether to leave it as it is.
    """
    check_history_length(history_length)
    fused = {x for m in model.modules() if isinstance(m, Fp8Module) for x in m.children()}
    chosen: list[Any] = [
        module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and module not in fused
        and not (keep and keep(name, module))
    ]
    for module in chosen:
        module.__class__ = Linear
        module._start_scaling(history_length)
    return model
