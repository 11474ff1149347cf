from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

# Address, shape, strides, dtype, device kind, device index.
TensorFields: TypeAlias = tuple[int, Sequence[int], Sequence[int], str, str, int]

class Problem:
    output_shape: list[int]
    output_strides: list[int]

def problem(
    q: TensorFields,
    k: TensorFields,
    v: TensorFields,
    out: TensorFields | None,
    precision: object,
    scale: object,
    causal: object,
    with_lse: bool,
    kernel: object,
    cpu_threads: int,
) -> Problem: ...

class Plan:
    workspace_bytes: int
    def __init__(self, problem: Problem, /) -> None: ...
    def run(
        self, q: int, k: int, v: int, out: int, lse: int, workspace: int, stream: int, /
    ) -> None: ...

class KernelVerdict:
    kernel: str
    precision: Literal["exact", "balanced", "fast"]
    reason: str

class Explanation:
    chosen: KernelVerdict | None
    others: list[KernelVerdict]

def explain(problem: Problem, /) -> Explanation: ...

class DeviceInfo:
    name: str
    isa: str
    sm: int
    multiprocessors: int
    memory_bytes: int

def cpu() -> DeviceInfo: ...
def cpu_isas() -> list[str]: ...
def gpus() -> list[DeviceInfo]: ...
def driver_version() -> int: ...
def prefer_nvrtc_folders(folders: Sequence[Path], /) -> None: ...

# Path and version.
def nvrtc() -> tuple[Path, str]: ...

# Folder (empty if there is none), files, bytes.
def cache() -> tuple[str, int, int]: ...

class Program:
    source: str
    target: str
    def compiler_log(self) -> str: ...
    def cubin(self) -> bytes: ...

def programs() -> list[Program]: ...
