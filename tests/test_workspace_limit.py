"""Under `workspace_limit` a call runs in pieces, and not one bit of its results changes."""

import math
import re

import pytest
import torch

import foveal
from foveal import _direct
from foveal._options import sort_arguments
from support.accuracy import assert_same
from support.caches import cache_of
from support.features import integers, normal, offsets, random_mask, slopes
from support.kernels import KERNELS, TUNED, random_inputs
from support.layouts import amid_nan, fused, tokens_first
from support.memory import reset_peak_memory
from support.refusals import refusal

# Neither count has a divisor, so the last piece is short.
BATCH, KV_HEADS = 3, 5
HEADS = 2 * KV_HEADS
QUERIES, KEYS = 150, 200
SHAPE = {"batch": BATCH, "heads": HEADS, "kv_heads": KV_HEADS}


@pytest.fixture(autouse=True)
def _many_threads():
    """A CPU kernel's workspace grows with the heads only while there are threads for them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(16)
    yield
    torch.set_num_threads(threads)


def workspace_bytes(q, k, v, **options):
    arguments = sort_arguments({"q": q, "k": k, "v": v}, True, options)
    return _direct.call_of(*arguments).plan().workspace_bytes


def least_limit(q, k, v, **options):
    """As the refusal gives it."""
    with pytest.raises(foveal.UnsupportedError, match="workspace_limit is 0 bytes") as refused:
        foveal.attention(q, k, v, workspace_limit=0, **options)
    return int(re.search(r"needs (\d+)", str(refused.value))[1])


def check_every_size_of_piece(kernel, q, k, v, **options):
    expected = kernel(q, k, v, return_lse=True, **options)
    least = least_limit(q, k, v, return_lse=True, **kernel.forcing, **options)
    needed = workspace_bytes(q, k, v, **kernel.forcing, **options)
    assert least < needed
    while needed > least:
        limit = needed - 1
        needed = workspace_bytes(q, k, v, workspace_limit=limit, **kernel.forcing, **options)
        assert needed <= limit
        out = torch.full_like(expected[0], math.nan)
        results = kernel(q, k, v, return_lse=True, out=out, workspace_limit=limit, **options)
        assert_same(results, expected)


@pytest.mark.kernels(precision=("balanced", "fast"))
@pytest.mark.parametrize("kv_heads", [KV_HEADS, HEADS, 1])
def test_pieces_give_the_bits_of_the_whole(kernel, kv_heads):
    q, k, v = kernel.inputs(QUERIES, KEYS, **SHAPE | {"kv_heads": kv_heads})
    check_every_size_of_piece(kernel, tokens_first(q), k + 1, amid_nan(v), causal="bottom_right")


@pytest.mark.kernels(precision="fast")
def test_keys_may_be_shared_over_the_batch(kernel):
    q, k, v = kernel.inputs(QUERIES, KEYS, **SHAPE)
    check_every_size_of_piece(kernel, q, k[:1].expand_as(k), v[:1].expand_as(v))


# mma_exact may need too little workspace to be cut.
@pytest.mark.kernels(name=[kernel.name for kernel in KERNELS if kernel.name != "mma_exact"])
@pytest.mark.kernels(family=(TUNED, "cpu_avx2", "cpu_portable"), precision=("exact", "fast"))
@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize(("items", "heads"), [(1, 1), (BATCH, 1), (1, HEADS), (BATCH, HEADS)])
def test_masks_terms_lengths_and_scales_are_sliced(kernel, items, heads, prepare):
    device = kernel.device
    mask = random_mask(device, items, heads, QUERIES, KEYS)
    # Whole tiles differ, so the summary of another item or head would be wrong.
    mask[-1, -1, :, :128] = False
    mask[0, 0, :64] = True
    check_every_size_of_piece(
        kernel,
        *kernel.inputs(QUERIES, KEYS, **SHAPE, dtype=torch.float8_e4m3fn),
        mask=foveal.prepare_mask(mask) if prepare else mask,
        bias=normal(device, items, heads, QUERIES, KEYS),
        key_lengths=integers(device, [KEYS, 0, 170, 0, 140, 0])[::2],
        diagonal="bottom_right",
        alibi_slopes=slopes(device, items, heads),
        sinks=normal(device, heads, items).T,
        q_scale=1 + slopes(device, items, heads),
        k_scale=1 + slopes(device, items, min(heads, KV_HEADS)),
        v_scale=2 + slopes(device, items, min(heads, KV_HEADS)),
    )


@pytest.mark.kernels(precision="fast")
@pytest.mark.parametrize("prepare", [False, True])
def test_packed_sequences_and_block_masks_are_sliced_by_heads(kernel, prepare):
    device = kernel.device
    mask = foveal.BlockMask(random_mask(device, HEADS, 10, 10), (45, 60))
    check_every_size_of_piece(
        kernel,
        *kernel.inputs(450, 600, **SHAPE | {"batch": 1}),
        cu_seqlens=(offsets(device, [100, 0, 330], start=5), offsets(device, [250, 50, 300])),
        key_lengths=integers(device, [250, 20, 222]),
        mask=foveal.prepare_mask(mask) if prepare else mask,
        sinks=normal(device, 3, HEADS),
    )


@pytest.mark.kernels(precision="fast")
def test_out_may_be_q_within_a_fused_projection(kernel):
    inputs = kernel.inputs(KEYS, KEYS, batch=BATCH, heads=KV_HEADS)
    expected = kernel(*inputs, return_lse=True)
    q, k, v = fused(*inputs)
    limit = least_limit(q, k, v, return_lse=True, **kernel.forcing)
    _, lse = kernel(q, k, v, return_lse=True, out=q, workspace_limit=limit)
    assert_same([q, lse, k, v], [*expected, *inputs[1:]])


@pytest.mark.kernels(precision="fast")
@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, tokens_first])
def test_out_may_be_some_heads_of_a_larger_tensor(kernel, layout, limited):
    q, k, v = kernel.inputs(QUERIES, KEYS, **SHAPE)
    larger = layout(q.new_full((BATCH, HEADS + 3, *q.shape[2:]), math.nan))
    expected = larger.clone()
    expected[:, 2:-1] = kernel(q, k, v)
    limit = least_limit(q, k, v, **kernel.forcing) if limited else None
    kernel(q, k, v, out=larger[:, 2:-1], workspace_limit=limit)
    assert_same(larger, expected)


def test_the_kernel_is_chosen_for_the_whole_call(device):
    q, k, v = random_inputs(device, *(8192, 8192) if device == "cuda" else (256, 256), **SHAPE)
    limit = least_limit(q, k, v, precision="fast")
    limited = foveal.attention(q, k, v, precision="fast", workspace_limit=limit)
    assert_same(limited, foveal.attention(q, k, v, precision="fast"))


@pytest.mark.kernels(precision="fast")
def test_too_low_a_limit_names_the_least_and_writes_nothing(kernel):
    q, k, v = kernel.inputs(QUERIES, KEYS, **SHAPE)
    least, before = least_limit(q, k, v, **kernel.forcing), q.clone()
    with refusal(foveal.UnsupportedError, f"is {least - 1} bytes", kernel.name, f"needs {least} "):
        kernel(q, k, v, out=q, workspace_limit=least - 1)
    assert_same(q, before)


def test_calls_with_nothing_to_attend(device):
    q, k, v = random_inputs(device, QUERIES, 0, **SHAPE, dtype=torch.float32)
    assert foveal.attention(q[:0], k[:0], v[:0], workspace_limit=0).numel() == 0
    limit = least_limit(q, k, v) if device == "cpu" else 0
    assert not foveal.attention(q, k, v, workspace_limit=limit).any()


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
def test_what_cannot_keep_to_a_limit_is_refused(function):
    q, k, v = random_inputs("cpu")
    for limit in (-1, 1e9, True, "1 GiB"):
        with refusal(foveal.InvalidArgumentError, "workspace_limit is", "integer of bytes"):
            function(q, k, v, workspace_limit=limit)
    with refusal(foveal.UnsupportedError, "workspace_limit", "dropout"):
        function(q, k, v, dropout=0.1, workspace_limit=2**40)
    with refusal(foveal.UnsupportedError, "workspace_limit", "torch.no_grad()"):
        function(q.requires_grad_(), k, v, workspace_limit=2**40)
    with torch.no_grad():
        function(q, k, v, dropout=0, workspace_limit=2**40)


def test_the_limit_reaches_a_compiled_call():
    attend = torch.compile(foveal.attention, backend="aot_eager", fullgraph=True)
    with refusal(foveal.UnsupportedError, "workspace_limit is 7 bytes"):
        attend(*random_inputs("cpu"), workspace_limit=7)


@pytest.mark.kernels(device="cuda", precision="fast")
def test_peak_memory_obeys_the_limit(kernel):
    def peak_bytes(**options):
        reset_peak_memory()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        kernel(q, k, v, out=q, **options)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    q, k, v = kernel.inputs(8192, 8192, batch=1, heads=16)
    whole = peak_bytes()
    assert whole >= k.numel() + v.numel()
    least = least_limit(q, k, v, **kernel.forcing)
    assert peak_bytes(workspace_limit=least) == least < whole // 2
    assert least < peak_bytes(workspace_limit=whole * 3 // 4) <= whole * 3 // 4


@pytest.mark.kernels(device="cuda", precision="fast")
def test_a_graph_replays_the_pieces(kernel):
    inputs = kernel.inputs(QUERIES, KEYS, **SHAPE)
    limit = least_limit(*inputs, **kernel.forcing)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = kernel(*inputs, workspace_limit=limit)
    for x in inputs:
        x.normal_()
    graph.replay()
    assert_same(captured, kernel(*inputs))


@pytest.mark.kernels(precision="fast")
@pytest.mark.parametrize("layout", ["starts", "pages16", "pages64"])
def test_caches(kernel, layout):
    q, k, v = kernel.inputs(9, KEYS, **SHAPE)
    _, stored, where = cache_of(k, v, [KEYS, 3, 130], layout, "int8", kernel.device)
    check_every_size_of_piece(kernel, q, *stored, **where)
