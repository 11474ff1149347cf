from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from torch import Tensor

# Of a tensor with no memory: address, shape, strides, dtype, device kind, device index.
TensorFacts: TypeAlias = tuple[int, Sequence[int], Sequence[int], str, str, int]
Operand: TypeAlias = Tensor | TensorFacts

class Call:
    # Shape, strides, and the type unless it is q's.
    output_layout: tuple[tuple[int, ...], tuple[int, ...], str | None]
    lse_shape: tuple[int, int, int]
    def plan(self) -> Plan: ...
    def programs(self, gpu: DeviceInfo, /) -> list[Program]: ...
    def explain(self) -> Explanation: ...
    def explain_on(self, device: DeviceInfo, /) -> Explanation: ...

def call(
    tensors: Mapping[str, Operand], options: dict[str, object], cpu_threads: int, /
) -> Call: ...

class Plan:
    kernel: str
    workspace_bytes: int
    def run(
        self, call: Call, out: int, lse: int, peaks: int, workspace: int, stream: int, /
    ) -> None: ...

class BackwardCall:
    def plan(self) -> BackwardPlan: ...
    def programs(self, gpu: DeviceInfo, /) -> list[Program]: ...
    def explain(self) -> Explanation: ...
    def explain_on(self, device: DeviceInfo, /) -> Explanation: ...

# `tensors` has lse, grad_out, grad_q, grad_k and grad_v, and any other gradients.
def backward_call(
    forward: Call, tensors: Mapping[str, Operand], kernel: str | None
) -> BackwardCall: ...

class BackwardPlan:
    workspace_bytes: int
    def run(self, call: BackwardCall, workspace: int, stream: int, /) -> None: ...

STAGED_FORMAT_VERSION: int

class Staging:
    layout: str
    shape: list[int]
    workspace_bytes: int
    def run(self, words: int, workspace: int, stream: int, /) -> None: ...

# `name` is "q", "k" or "v".
def staging(
    name: str, tensor: Operand, mask: Operand | None, layout: str, cpu_threads: int
) -> Staging: ...
def substitute_staged(
    call: Call, name: str, layout: str, words: Operand, masked: bool, /
) -> None: ...
def staged_layout_of(kernel: str, /) -> str: ...
def staged_head_words(name: str, layout: str, tokens: int, dim: int, /) -> int | None: ...
def dequantize_staged(
    name: str, shape: Sequence[int], layout: str, words: Operand, numbers: int, /
) -> None: ...
def mask_summary_size(mask: Operand, block: tuple[int, int], /) -> int: ...
def summarize_mask(
    mask: Operand,
    block: tuple[int, int],
    summary: Operand,
    cpu_threads: int,
    stream: int,
    /,
) -> None: ...
def merge(
    outputs: Sequence[Operand],
    lses: Sequence[Operand],
    out: Operand,
    lse: int,
    cpu_threads: int,
    stream: int,
    /,
) -> None: ...
def merge_backward(
    outputs: Sequence[Operand],
    lses: Sequence[Operand],
    grad_out: Operand,
    grad_lse: Operand,
    addresses: list[int],
    cpu_threads: int,
    stream: int,
    /,
) -> None: ...

# CPU threads, stream, workspace.
Resources: TypeAlias = tuple[int, int, int]
# Block, warp, per_thread.
Groups: TypeAlias = tuple[object, ...]

def to_int8(
    x: Operand,
    mean: Operand | None,
    groups: Groups,
    multiplier: float,
    rule: str,
    codes: Operand,
    scales: Operand,
    resources: Resources,
    /,
) -> None: ...
def from_int8(
    codes: Operand,
    scales: Operand,
    groups: Groups,
    result: Operand,
    resources: Resources,
    /,
) -> None: ...
def parcel_bytes(tokens: int, dim: int, run: int, /) -> int: ...
def to_parcel(
    x: Operand,
    mean: Operand | None,
    run: int,
    parcel: Operand,
    resources: Resources,
    /,
) -> None: ...
def from_parcel(
    parcel: Operand,
    mean: Operand | None,
    run: int,
    result: Operand,
    resources: Resources,
    /,
) -> None: ...
def to_fp8(
    x: Operand,
    largest_code: float,
    codes: Operand,
    scales: Operand,
    mean: Operand | None,
    resources: Resources,
    /,
) -> None: ...
def normalize(
    x: Operand,
    mean: Operand | None,
    scales: Operand | None,
    result: Operand,
    resources: Resources,
    /,
) -> None: ...
def token_mean(x: Operand, mean: Operand, resources: Resources, /) -> None: ...
def power_of_two_scales(x: Operand, scales: Operand, resources: Resources, /) -> None: ...
def scale_count(operation: str, groups: Groups, tokens: int, /) -> int: ...
def quantizer_workspace_bytes(operation: str, x: Operand, /) -> int: ...
def may_overlap(a: Operand, b: Operand, /) -> bool: ...

# CPU threads, the stream, and a function from a size to the address of a workspace.
NamedResources: TypeAlias = tuple[int, int, Callable[[int], int]]
NamedFunction: TypeAlias = Callable[[str, dict[str, object], NamedResources], None]

cache_append: NamedFunction
cache_write: NamedFunction
cache_truncate: NamedFunction
fp8_convert: NamedFunction
fp8_gemm: NamedFunction
fp8_transpose: NamedFunction
fp8_layer_norm: NamedFunction
fp8_layer_norm_backward: NamedFunction
fp8_update_scales: NamedFunction

def ledger_words(rows: int, pages: int, /) -> int: ...
def check_cache(used_pages: int, fault: int, sequence: int, figure: int, /) -> None: ...

class KernelVerdict:
    kernel: str
    precision: Literal["exact", "balanced", "fast"]
    reason: str

class Explanation:
    chosen: KernelVerdict | None
    others: list[KernelVerdict]

class DeviceInfo:
    name: str
    isa: str
    sm: int
    multiprocessors: int
    shared_memory_bytes: int
    memory_bytes: int

def cpu() -> DeviceInfo: ...
def described_cpus() -> list[DeviceInfo]: ...
def cpu_isas() -> list[str]: ...
def gpus() -> list[DeviceInfo]: ...
def architectures() -> list[int]: ...
def described_gpu(sm: int, /) -> DeviceInfo: ...
def driver_version() -> int: ...
def prefer_toolkit_folders(folders: Sequence[Path], /) -> None: ...

# Path and version.
def nvrtc() -> tuple[Path, str]: ...

# Folder (empty if there is none), files, bytes.
def cache_is_trusted() -> bool: ...
def cache() -> tuple[str, int, int]: ...

class Program:
    source: str
    target: str
    shared_bytes: int
    def fill_cache(self) -> bool: ...
    def compiler_log(self) -> str: ...
    def cubin(self) -> bytes: ...

def programs(gpu: DeviceInfo, /) -> list[Program]: ...

# The name and the text of each header.
def embedded_sources() -> list[tuple[str, str]]: ...
