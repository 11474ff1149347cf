"""The kernels under test, and how a test calls one."""

import dataclasses

import pytest
import torch

import foveal
from foveal import _core
from support.accuracy import assert_accurate

PRECISIONS = ("exact", "balanced", "fast")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
HEAD_DIMS = (64, 128)


def random_inputs(
    device,
    queries=200,
    keys=333,
    *,
    batch=2,
    heads=2,
    kv_heads=None,
    dim=128,
    value_dim=None,
    dtype=torch.bfloat16,
    seed=0,
):
    """N(0, 1) q, k and v, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    kv_shape = (batch, kv_heads or heads, keys)
    return [
        torch.randn(shape, generator=generator).to(dtype).to(device)
        for shape in ((batch, heads, queries, dim), (*kv_shape, dim), (*kv_shape, value_dim or dim))
    ]


def why_no_gpu():
    if not torch.cuda.is_available():
        return "needs a GPU"
    return None if torch.cuda.get_device_capability() >= (7, 5) else "needs sm_75 or newer"


# As foveal sees it, so FOVEAL_GPU_ARCH turns the whole suite on another architecture's kernels.
GPU_SM = 90 if why_no_gpu() else _core.gpus()[0].sm
TUNED = "hopper" if GPU_SM == 90 else "mma"
SUMS_IN_FLOAT16 = GPU_SM in (75, 86, 89, 120, 121)


def planned_precision(device, precision):
    """Of a long call without gradients."""
    lacks_fp8 = device == "cuda" and GPU_SM < 120 and GPU_SM not in (89, 90)
    return "balanced" if precision == "fast" and lacks_fp8 else precision


@dataclasses.dataclass(frozen=True)
class Kernel:
    family: str
    precision: str

    @property
    def name(self):
        return f"{self.family}_{self.precision}"

    @property
    def device(self):
        return "cpu" if self.family.startswith("cpu_") else "cuda"

    @property
    def is_tuned(self):
        return self.family in ("hopper", "mma")

    @property
    def layout(self):
        """Of its staged operands."""
        return "cuda" if self.device == "cuda" else self.family.replace("amx", "avx512")

    @property
    def forcing(self):
        return {"kernel": self.name, "precision": self.precision}

    @property
    def backward_forcing(self):
        """What an explicit backward call must be told of a forward call with `forcing`."""
        return {"forward_kernel": self.name, "precision": self.precision}

    @property
    def backward_name(self):
        return "general_backward" if self.is_tuned and GPU_SM < 80 else f"{self.family}_backward"

    @property
    def lse_changes_output(self):
        """Whether asking for the log-sum-exp makes it round its weights another way."""
        return self.name == "hopper_fast"

    def takes(self, dtype, *dims):
        """Whether it is meant to run this type and these head dims. Any may be None."""
        tuned = all(dim % 8 == 0 and dim <= 256 for dim in dims if dim is not None)
        return not self.is_tuned or (tuned and dtype is not torch.float32)

    def why_absent(self):
        if self.device == "cuda":
            return why_no_gpu()
        isa = self.family.removeprefix("cpu_")
        return None if isa in _core.cpu_isas() else f"needs a CPU with {isa}"

    def inputs(self, *args, **kwargs):
        return random_inputs(self.device, *args, **kwargs)

    def __call__(self, q, k, v, **options):
        """`foveal.attention`, after making sure that it is this kernel that runs."""
        explanation = foveal.explain(q, k, v, **self.forcing, **options)
        assert explanation.kernel == self.name, explanation.reasons[self.name]
        assert explanation.precision == self.precision
        return foveal.attention(q, k, v, **self.forcing, **options)

    def check(self, q, k, v, **options):
        """Runs, asserts the error promise, and returns the output and the log-sum-exp."""
        out, lse = self(q, k, v, return_lse=True, **options)
        assert_accurate(out, lse, q, k, v, self.precision, **options)
        if self.lse_changes_output:
            assert_accurate(self(q, k, v, **options), lse, q, k, v, self.precision, **options)
        return out, lse


def reader_of(layout):
    """The kernel that takes all three operands staged in it."""
    return Kernel(TUNED if layout == "cuda" else layout, "fast")


class Decoder(Kernel):
    @property
    def name(self):
        return f"{self.family}_decode"


def on(device, value, name):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] if device == "cuda" else [])


def over(kernels):
    """Gives a test's `kernel` fixture these, in place of KERNELS."""
    return pytest.mark.parametrize(
        "kernel", [on(x.device, x, x.name) for x in kernels], indirect=True
    )


DECODERS = [
    Decoder(family, "exact") for family in ("mma", "cpu_avx512", "cpu_avx2", "cpu_portable")
]
KERNELS = [
    Kernel(family, precision)
    for family in (TUNED, "cpu_amx", "cpu_avx512", "cpu_avx2", "cpu_portable")
    for precision in PRECISIONS
] + [Kernel("general", "exact")]

# The suite tests one tuned family at a time.
TABLE = {*KERNELS, *DECODERS, *(Kernel(x, p) for x in ("hopper", "mma") for p in PRECISIONS)}

# Gradients after `fast` are those after `balanced`. On a GPU, each case compiles more programs.
EXACT_OR_CPU_BALANCED = [
    kernel.name
    for kernel in KERNELS
    if kernel.precision == "exact" or (kernel.precision, kernel.device) == ("balanced", "cpu")
]
