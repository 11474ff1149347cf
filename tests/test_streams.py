"""Streams, CUDA graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.accuracy import assert_same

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


def test_threads_call_at_once(kernel):
    calls = [kernel.inputs(150, 210 + seed % 2, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: kernel(*inputs), calls))
    assert_same(results, [kernel(*inputs) for inputs in calls])
