"""A sample of each architecture's kernels on the GPU at hand. FOVEAL_GPU_ARCH runs all of them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from foveal import _core
from support.features import random_mask
from support.gradients import check_gradients
from support.kernels import GPU_SM, PRECISIONS, Kernel, random_inputs
from support.processes import run_python

pytestmark = pytest.mark.gpu


def check_sample():
    exact, *others = (Kernel("mma", precision) for precision in PRECISIONS)
    inputs, mask = random_inputs("cuda"), random_mask("cuda", 200, 333)
    with ThreadPoolExecutor() as pool:  # Compiles side by side.
        jobs = [pool.submit(kernel.check, *inputs, mask=mask) for kernel in (exact, *others)]
        check_gradients(exact, *inputs, causal="bottom_right")
    for job in jobs:
        job.result()
    gpu = _core.gpus()[0]
    print(gpu.sm, gpu.shared_memory_bytes >> 10, foveal.explain(*inputs).kernel)


@pytest.mark.slow
@pytest.mark.parametrize(("sm", "kibibytes"), [(75, 64), (80, 163), (89, 99)])
def test_a_forced_architecture_runs_its_own_kernels(sm, kibibytes):
    real = torch.cuda.get_device_properties(0)
    if 10 * real.major + real.minor < sm or real.shared_memory_per_block_optin < kibibytes << 10:
        pytest.skip(f"needs a GPU that can stand in for sm_{sm}")
    code = f"""
        import sys
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from test_architectures import check_sample
        check_sample()
    """
    assert run_python(code, FOVEAL_GPU_ARCH=f"sm_{sm}") == f"{sm} {kibibytes} mma_exact"


@pytest.mark.skipif(GPU_SM != 90, reason="the whole suite runs these kernels here")
@pytest.mark.parametrize("precision", ["exact", "balanced"])
def test_the_mma_kernels_with_the_instructions_of_newer_gpus(precision):
    """No stand-in's PTX has overlapping launches, or atomics of 16 bytes."""
    kernel = Kernel("mma", precision)
    inputs = kernel.inputs(keys=4500)
    kernel.check(*inputs, causal="bottom_right")
    check_gradients(kernel, *inputs, causal="bottom_right")


def test_an_unknown_architecture_is_refused():
    code = """
        import torch, foveal
        try:
            foveal.attention(*torch.zeros(3, 1, 1, 8, 8, device="cuda"))
        except foveal.InvalidArgumentError as error:
            print(error)
    """
    assert 'FOVEAL_GPU_ARCH is "ampere". Make it one of sm_75' in run_python(
        code, FOVEAL_GPU_ARCH="ampere"
    )


def test_a_precompiled_cache_serves_inference_and_training(tmp_path):
    if os.environ.get("FOVEAL_GPU_ARCH") or GPU_SM not in _core.architectures():
        pytest.skip("needs a known GPU that stands for itself")
    (tmp_path / "table.csv").write_text("dim,dtype,precision,backward\n64,float16,exact,yes\n")
    code = f"""
        import torch, foveal
        from foveal import _cli, _core
        _cli.main(["precompile", "--arch", "sm_{GPU_SM}", "--variants", "{tmp_path}/table.csv"])
        before = _core.cache()
        q, k, v = torch.randn(3, 2, 700, 5, 64, dtype=torch.float16, device="cuda").transpose(2, 3)
        foveal.attention(q, k, v)
        foveal.attention(q.requires_grad_(), k, v, causal=True).sum().backward()
        print(before[1] > 0 and _core.cache() == before)
    """
    assert run_python(code, FOVEAL_CACHE_DIR=tmp_path / "cache").endswith("True")
