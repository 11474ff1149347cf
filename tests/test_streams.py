"""Streams, CUDA graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.accuracy import assert_same
from support.kernels import TUNED
from support.processes import run_python

SHAPE = {"queries": 1024, "keys": 1024, "batch": 1, "heads": 12}
DELAY_CYCLES = 10**8


@pytest.mark.kernels(device="cuda")
def test_work_is_queued_on_the_current_stream(kernel):
    inputs = kernel.inputs(**SHAPE)
    expected = kernel(*inputs)
    late = [torch.zeros_like(x) for x in inputs]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        kernel(*late)  # Fills this stream's memory pool: a new allocation could synchronise.
        torch.cuda._sleep(DELAY_CYCLES)  # A launch on any other stream would find zeros.
        for target, x in zip(late, inputs, strict=True):
            target.copy_(x)
        out = kernel(*late)
    stream.synchronize()
    assert_same(out, expected)


@pytest.mark.kernels(device="cuda")
@pytest.mark.parametrize("causal", [False, True])
def test_a_graph_replays_on_new_values(kernel, causal):
    """A capture also fails on any synchronisation with the host."""
    inputs = kernel.inputs(**SHAPE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = kernel(*inputs, causal=causal, return_lse=True)
    for seed, factor in ((1, 10), (2, 1)):
        for x, new in zip(inputs, kernel.inputs(**SHAPE, seed=seed), strict=True):
            x.copy_(factor * new)
        graph.replay()
        assert_same(captured, kernel(*inputs, causal=causal, return_lse=True))


@pytest.mark.gpu
def test_a_graph_captures_the_first_call_of_a_process(tmp_path):
    """So the driver is loaded, and each kernel compiled and loaded, inside the capture."""
    code = f"""
        import torch, foveal
        q, k, v = torch.randn(3, 2, 4, 300, 64, dtype=torch.float16, device="cuda")
        lengths = torch.tensor([300, 77], device="cuda")
        mask = torch.rand(300, 300, device="cuda") < 0.7

        def call():
            options = dict(mask=foveal.prepare_mask(mask), key_lengths=lengths, return_lse=True)
            fast = foveal.attention(q, k, v, precision="fast", kernel="{TUNED}_fast", **options)
            general = foveal.attention(q.float(), k.float(), v.float(), **options)
            return foveal.merge(*zip(fast, general))[0]

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = call()
        v.normal_(), mask.logical_not_(), lengths.copy_(lengths.flip(0))
        graph.replay()
        print(captured.equal(call()) and bool(captured.any()))
    """
    assert run_python(code, FOVEAL_CACHE_DIR=tmp_path) == "True"


def test_threads_call_at_once(kernel):
    calls = [kernel.inputs(150, 210 + seed % 2, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: kernel(*inputs), calls))
    assert_same(results, [kernel(*inputs) for inputs in calls])
