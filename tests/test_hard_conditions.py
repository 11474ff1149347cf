"""What an operator meets: many threads, little memory, long runs, hostile text and huge sizes."""

import gc
import os
import pathlib
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import foveal
from foveal import InvalidArgumentError, UnsupportedError, _core, _direct, _options, quantize
from support.accuracy import assert_same
from support.kernels import PRECISIONS, random_inputs
from support.processes import run_python
from support.refusals import refusal


@pytest.mark.kernels(device="cuda")
def test_eight_threads_on_eight_streams(kernel):
    calls = [kernel.inputs(300, 700 + seed % 3, seed=seed) for seed in range(8)]

    def both_passes(inputs):
        out, lse = kernel(*inputs, return_lse=True)
        forcing = {"deterministic": True, **kernel.backward_forcing}
        return [out, *foveal.attention_backward(out, *inputs, out, lse, **forcing)[:3]]

    def on_own_stream(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [both_passes(inputs) for _ in range(5)]
        stream.synchronize()
        return results

    torch.cuda.synchronize()
    with ThreadPoolExecutor(8) as pool:
        for inputs, results in zip(calls, pool.map(on_own_stream, calls), strict=True):
            expected = both_passes(inputs)
            for result in results:
                assert_same(result, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_after_import_can_use_the_device(device):
    code = f"""
        import os, signal, torch, foveal
        if os.fork() == 0:
            signal.alarm(200)
            x = torch.ones(1, 2, 300, 64, dtype=torch.float16, device="{device}")
            print(foveal.attention(x, x, x).equal(x), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    assert run_python(code) == "True"


@pytest.mark.gpu
def test_a_call_that_runs_out_of_gpu_memory_loses_nothing():
    """First there is no room for the output, and then none for the workspace."""
    q, k, v = random_inputs("cuda", 8192, 8192, batch=1, heads=16)
    options = {"precision": "balanced"}
    expected, out = foveal.attention(q, k, v, **options), torch.zeros_like(q)
    gc.collect()
    torch.cuda.empty_cache()
    held = []
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):  # Fills the gaps in what is reserved.
            held.extend(iter(lambda: q.new_empty(2**21), None))
        for arguments in ({}, {"out": out}):
            with pytest.raises(torch.OutOfMemoryError):
                foveal.attention(q, k, v, **options, **arguments)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not out.any()
    assert_same(foveal.attention(q, k, v, **options, out=out), expected)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_100_000_calls_with_changing_shapes_leave_memory_flat(device):
    code = f"""
        import os, pathlib, torch, foveal
        torch.set_num_threads(1)
        x = torch.ones(1, 1, 400, 8, dtype=torch.float16, device="{device}")

        def memory_after(calls):
            for i in calls:
                q, k = x[:, :, : 1 + i % 40], x[:, :, : 1 + i % 391]
                foveal.attention(q, k, k, scale=1 / (1 + i))
            pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
            return pages * os.sysconf("SC_PAGESIZE") + torch.cuda.memory_reserved()

        warm = memory_after(range(16_000))
        print(memory_after(range(16_000, 116_000)) - warm)
    """
    assert int(run_python(code)) < 2 * 2**20  # 21 bytes a call.


@pytest.mark.parametrize(
    "name", ["kernel", "precision", "causal", "diagonal", "scale", "out_dtype"]
)
def test_no_text_of_the_callers_gets_as_far_as_a_program(name):
    with pytest.raises((InvalidArgumentError, UnsupportedError)):
        foveal.explain(*random_inputs("cpu"), **{name: 'hopper_exact"\n#error injected'})


def test_a_programs_source_holds_none_of_the_calls_own_numbers():
    shape, strides = (1, 8, 4321, 64), (8 * 4321 * 64, 4321 * 64, 64, 1)
    x = (4096, shape, strides, "float16", "cuda", 0)
    options = {"precision": "fast", "scale": 0.8765, "softcap": 98.76, "window": (7654, 0)}
    programs = _core.call(dict.fromkeys("qkv", x), options, 1).programs(_core.described_gpu(90))
    assert len(programs) >= len(PRECISIONS)
    assert not any(re.search(r"4321|8765|98\.7|7654", program.source) for program in programs)


def test_sizes_beyond_the_limits_are_refused_before_anything_is_allocated(device):
    one = torch.ones(1, 1, 1, 64, dtype=torch.float16, device=device)
    for shape in ((1, 1, 2**30 - 1023, 64), (2**15, 2**15, 2**15, 64)):
        with refusal(InvalidArgumentError, "beyond the limits of 1073740800 tokens and 2^48"):
            foveal.attention(*[one.expand(shape)] * 3)


def test_a_view_of_freed_memory_is_refused(device):
    q, k, v = random_inputs(device, 64, 128)
    tail = k[:, :, 64:]
    k.untyped_storage().resize_(0)
    for call in (lambda: foveal.attention(q, tail, v[:, :, 64:]), lambda: quantize.key(tail)):
        with refusal(InvalidArgumentError, "has no memory"):
            call()


def test_calls_that_skip_the_operators_refuse_types_that_redefine_them(device):
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    class Labelled(torch.Tensor):
        pass

    q, k, v = random_inputs(device, 64, 128)
    staged, options = quantize.key(k), {"precision": "balanced"}
    for x in (TwoTensor(v, v), torch.Tensor._make_subclass(Doubled, v)):
        with refusal(UnsupportedError, type(x).__name__, "plain torch.Tensor"):
            quantize.key(x)
        with refusal(UnsupportedError, type(x).__name__, "plain torch.Tensor"):
            foveal.attention(q, staged, x, **options)
    with refusal(InvalidArgumentError, "has no memory"):
        torch.func.functionalize(lambda x: quantize.key(x[:, :, 64:]))(k)
    expected = foveal.attention(q, staged, v, **options)
    assert torch.equal(foveal.attention(q, staged, v.as_subclass(Labelled), **options), expected)


@pytest.mark.parametrize("backward", [False, True])
def test_ten_times_the_length_takes_ten_times_the_workspace(kernel, backward):
    def workspace_bytes(tokens):
        x = torch.empty(1, 2, tokens, 128, dtype=torch.bfloat16, device=kernel.device)
        tensors, values = _options.sort_arguments(dict.fromkeys("qkv", x), True, kernel.forcing)
        if not backward:
            return _direct.call_of(tensors, values).plan().workspace_bytes
        tensors |= {"output": x, "grad_out": x, "lse": _direct.new_lse(x)}
        call = _direct._backward_call_of(tensors, values, dict.fromkeys("qkv", x))
        return call.plan().workspace_bytes

    # Both are beyond 32,768 keys, up to which an 8-bit backward pass sums dQ in half the bytes.
    assert workspace_bytes(409_600) <= 10.1 * workspace_bytes(40_960)


@pytest.mark.skipif(shutil.which("readelf") is None, reason="needs readelf")
def test_the_binary_needs_neither_pytorch_nor_cuda():
    """So one wheel serves every PyTorch, and machines with no driver."""
    listing = subprocess.check_output(["readelf", "-d", pathlib.Path(_core.__file__)], text=True)
    needed = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+_]+)", listing))
    assert "c" in needed
    assert needed <= {"c", "m", "dl", "pthread", "stdc++", "gcc_s", "gomp", "omp", "ld"}
