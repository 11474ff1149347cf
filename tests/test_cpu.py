"""What only the CPU back end has: threads, instruction sets, any head dim, and narrow sums."""

import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import foveal
from foveal import _core, _direct, _options
from support.accuracy import assert_accurate, assert_same
from support.features import integers, normal, offsets, random_mask, slopes
from support.gradients import by_kernel, output_gradient
from support.kernels import DTYPES, PRECISIONS, random_inputs
from support.processes import run_python

pytestmark = pytest.mark.kernels(device="cpu")

ISAS = ("portable", "avx2", "avx512", "amx")


@pytest.mark.parametrize("causal", [False, "bottom_right"])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads"),
    [(901, 700, 1, 1), (333, 290, 14, 7), (40, 150, 35, 35)],
    ids=["one head", "waves of heads", "a head to a thread"],
)
def test_every_thread_count_gives_the_same_bits(
    kernel, set_threads, queries, keys, heads, kv_heads, causal
):
    inputs = kernel.inputs(queries, keys, batch=1, heads=heads, kv_heads=kv_heads, dim=64)
    set_threads(1)
    alone = kernel.check(*inputs, causal=causal)
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same(kernel(*inputs, causal=causal, return_lse=True), alone)
        q = inputs[0].clone()
        assert_same(kernel(q, *inputs[1:], causal=causal, out=q), alone[0])


@pytest.mark.parametrize(
    "lengths",
    [[700, 0, 3, 130, 1], [20] * 40, [400] + [1] * 450],
    ids=["waves", "a head to a thread", "more heads than a wave holds"],
)
def test_every_thread_count_gives_the_same_bits_for_packed_sequences(kernel, set_threads, lengths):
    tokens = sum(lengths) + 5
    inputs = kernel.inputs(tokens, tokens, batch=1, heads=4, kv_heads=2, dim=32)
    options = {"cu_seqlens": offsets("cpu", lengths, start=2), "window": (200, 9)}
    set_threads(1)
    alone = kernel.check(*inputs, **options)
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same(kernel(*inputs, return_lse=True, **options), alone)


def test_every_thread_count_gives_the_same_bits_with_masks_and_terms(kernel, set_threads):
    inputs = kernel.inputs(333, 700, batch=3, heads=6, kv_heads=2, dim=32)
    options = {
        "mask": foveal.BlockMask(random_mask("cpu", 3, 6, 9, 5, keep=0.3), (40, 150)),
        "key_lengths": integers("cpu", [700, 0, 391]),
        "bias": normal("cpu", 333, 700),
        "alibi_slopes": slopes("cpu", 6),
        "diagonal": "bottom_right",
        "softcap": 5.0,
        "sinks": normal("cpu", 6),
    }
    set_threads(1)
    alone = kernel.check(*inputs, **options)
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same(kernel(*inputs, return_lse=True, **options), alone)


def test_every_thread_count_gives_the_same_gradients(kernel, set_threads):
    q, k, v = kernel.inputs(300, 300, batch=1, heads=4, kv_heads=2, dim=32)
    arguments = (kernel, q, k, v, output_gradient(q, v))
    set_threads(1)
    expected = by_kernel(*arguments, causal=True).gradients
    for threads in (2, 3, 7):
        set_threads(threads)
        assert_same(by_kernel(*arguments, causal=True).gradients, expected)


def test_callers_that_share_a_plan_and_each_have_threads(kernel, set_threads):
    calls = [kernel.inputs(150, 300, seed=seed) for seed in range(6)]
    expected = [kernel(*inputs) for inputs in calls]

    def call(inputs):
        set_threads(2)
        return [kernel(*inputs) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for results, wanted in zip(pool.map(call, calls), expected, strict=True):
            assert_same(results, [wanted] * 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("starts_the_pool", ["foveal.attention(x, x, x)", "x.exp()"])
def test_a_child_forked_after_parallel_work_can_call(starts_the_pool):
    code = f"""
        import ctypes, hashlib, os, signal, torch, foveal
        torch.set_num_threads(2)
        x = torch.randn(1, 4, 512, 64)
        {starts_the_pool}

        def report():  # With no operator of PyTorch's, since those would hang in the child.
            out = foveal.attention(x, x, x)
            digest = hashlib.sha256(ctypes.string_at(out.data_ptr(), out.nbytes))
            print(digest.hexdigest(), flush=True)

        if os.fork() == 0:
            signal.alarm(120)
            report()
            os._exit(0)
        assert os.wait()[1] == 0
        report()
    """
    child, parent = run_python(code).split()
    assert child == parent


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_the_threads_are_pytorchs_own():
    code = """
        import os, torch, foveal
        torch.set_num_threads(3)
        x = torch.randn(1, 4, 512, 64).exp()
        before = set(os.listdir("/proc/self/task"))
        foveal.attention(x, x, x)
        print(len(set(os.listdir("/proc/self/task")) - before))
    """
    assert run_python(code) == "0"


@pytest.mark.parametrize("cap", ISAS)
def test_the_environment_caps_the_instruction_set(cap):
    code = """
        import torch, foveal
        x = torch.ones(1, 1, 64, 64)
        explanation = foveal.explain(x, x, x)
        print(explanation.kernel, explanation.reasons.get("cpu_avx512_exact"), sep="\\n")
        assert torch.equal(foveal.attention(x, x, x), x)
    """
    chosen, why_not_avx512 = run_python(code, FOVEAL_CPU_ISA=cap).splitlines()
    best = min(cap, _core.cpu_isas()[-1], key=ISAS.index)
    assert chosen == f"cpu_{best}_exact"
    if best in ISAS[:2]:
        assert f"allows only {best}" in why_not_avx512 or "not in this build" in why_not_avx512


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_avx512_runs_wherever_linux_reports_what_it_needs():
    code = """
        import torch, foveal
        x = torch.ones(1, 1, 64, 64, dtype=torch.bfloat16)
        assert torch.equal(foveal.attention(x, x, x), x)
        explanation = foveal.explain(x, x, x)
        print(explanation.reasons.get("cpu_avx512_exact", explanation.kernel))
    """
    verdict = run_python(code, FOVEAL_CPU_ISA="avx512")
    if "not in this build" in verdict:
        pytest.skip(verdict)
    needed = {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
    reported = set(Path("/proc/cpuinfo").read_text().split())
    assert (verdict == "cpu_avx512_exact") == (needed <= reported)


def test_an_unknown_instruction_set_is_an_error():
    code = """
        import torch, foveal
        x = torch.ones(1, 1, 8, 64)
        try:
            foveal.attention(x, x, x)
        except foveal.InvalidArgumentError as error:
            print(error)
    """
    message = run_python(code, FOVEAL_CPU_ISA="sse9")
    assert 'FOVEAL_CPU_ISA is "sse9"' in message
    assert ", ".join(ISAS) in message


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 1), (7, 3), (40, 40), (72, 80), (192, 128), (128, 256), (1024, 520)]
)
def test_any_head_dim(kernel, dim, value_dim):
    q, k, _ = kernel.inputs(100, 150, dim=dim)
    v = kernel.inputs(100, 150, dim=value_dim, seed=1)[2]
    kernel.check(q, k, v)


def test_a_head_dim_above_the_limit_is_refused():
    with pytest.raises(foveal.UnsupportedError, match="1025, above its limit of 1024"):
        foveal.attention(*random_inputs("cpu", 2, 2, dim=1025))


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.kernels(precision="exact")
def test_every_16_bit_value_is_read_and_written_unchanged(kernel, dtype):
    v = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, -1, 1, 64)
    q = torch.zeros_like(v)
    assert_same(kernel(q, q, v), v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("exponent", [-122, 125])
def test_values_at_the_ends_of_the_range(kernel, dtype, exponent):
    q, k, v = kernel.inputs(dtype=dtype)
    v = v.abs().clamp(1, 7)
    size = 2.0**exponent
    out, lse = kernel(q, k, v * size, return_lse=True)
    assert_accurate(out / size, lse, q, k, v, kernel.precision)


def test_queries_equal_to_keys_do_not_overflow_a_narrow_sum(kernel):
    """Parallel codes reach the bound of a sum. Opposite keys keep each tile's mean at zero."""
    _, k, v = kernel.inputs(keys=2048, batch=1, heads=1)
    k[:, :, 1::2] = -k[:, :, ::2]
    kernel.check(k, k, v, scale=0.05)


def test_equal_weights_on_extreme_values_do_not_overflow_a_narrow_sum(kernel):
    q, k, v = kernel.inputs(keys=256, batch=1, heads=1)
    v[:, :, :128], v[:, :, 128:] = 1, -1
    k[:, :, :128], k[:, :, 128:] = 0.125, -0.125
    kernel.check(q.abs(), k, v)


@pytest.mark.parametrize("softcap", [1e-30, 1.0, 50.0, 1e30])
@pytest.mark.kernels(precision="exact")
def test_softcap_is_as_exact_as_a_float_from_tiny_scores_to_huge_ones(kernel, softcap):
    """With one key, the log-sum-exp is the capped score."""
    ratios = torch.cat([torch.logspace(-6, 3, 500), torch.linspace(0.5, 2, 500)])
    q = (torch.cat([ratios, -ratios]) * softcap).view(1, 1, -1, 1)
    one = torch.ones(1, 1, 1, 1)
    _, lse = kernel(q, one, one, softcap=softcap, return_lse=True)
    expected = softcap * torch.tanh(q.double().squeeze(-1) / softcap)
    torch.testing.assert_close(lse.double(), expected, rtol=4 * torch.finfo().eps, atol=0)


@pytest.mark.parametrize("softcap", [None, 10.0])
def test_a_query_that_sees_no_key_may_be_nan(kernel, softcap):
    q, k, v = kernel.inputs()
    mask = random_mask("cpu", 200, 333)
    mask[5::7] = False
    expected = kernel.check(q, k, v, mask=mask, softcap=softcap)
    q[:, :, 5::7] = math.nan
    assert_same(kernel(q, k, v, mask=mask, softcap=softcap, return_lse=True), expected)


def workspace_sizes(x, precision, **options):
    for isa in _core.cpu_isas():
        forcing = {"precision": precision, "kernel": f"cpu_{isa}_{precision}"}
        arguments = _options.sort_arguments({"q": x, "k": x, "v": x}, False, forcing | options)
        yield _direct.call_of(*arguments).plan().workspace_bytes


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_workspace_of_packed_sequences_follows_their_total_length(precision, set_threads):
    set_threads(8)
    x = torch.zeros(64, dtype=torch.float16).expand(1, 8, 2**18, 64)
    one_head_bytes = 2 * x[0, 0].numel() * 4
    sizes = workspace_sizes(x, precision, cu_seqlens=offsets("cpu", [64] * 4096))
    assert max(sizes) < 1.1 * one_head_bytes


def test_short_packed_sequences_are_not_quantised():
    if _core.cpu_isas()[-1] == "portable":
        pytest.skip("needs a CPU with avx2")
    x = torch.zeros(64, dtype=torch.float16).expand(1, 2, 4096, 64)
    for length, precision in ((16, "exact"), (1024, "fast")):
        cu_seqlens = offsets("cpu", [length] * (4096 // length))
        assert (
            foveal.explain(x, x, x, precision="fast", cu_seqlens=cu_seqlens).precision == precision
        )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_many_small_heads_need_little_workspace(precision, set_threads):
    set_threads(8)
    x = torch.zeros(64, dtype=torch.float16).expand(65536, 8, 4, 64)
    assert max(workspace_sizes(x, precision)) < 4 * 2**20
