"""`flash_attn_with_kvcache`."""

import math

import pytest
import torch

import foveal
from foveal.compat.flash_attn import flash_attn_with_kvcache
from support.accuracy import assert_same
from support.compat import assert_near, assert_same_lse, band, formula, halves
from support.features import integers, normal
from support.kernels import TUNED
from support.refusals import refusal

ROOM = 96


def turned(x, angles, interleaved):
    """[tokens, heads, dim] by [tokens, pairs], as complex numbers."""
    x, pairs = x.double().clone(), angles.shape[1]
    both = x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs))
    both = both if interleaved else both.mT
    product = torch.complex(*both.unbind(-1)) * torch.exp(1j * angles.double())[:, None]
    both.copy_(torch.view_as_real(product))
    return x


def layouts(device):
    """Each with the caches' leading axes, its options, and every sequence's slots in order."""
    rows = torch.arange(3 * ROOM, device=device).view(3, ROOM)
    index, table = integers(device, [2, 0]), integers(device, [[5, 0, 3], [1, 4, 2]])
    return {
        "slots": ((3, ROOM), {}, rows[:2]),
        "indexed": ((3, ROOM), {"cache_batch_idx": index}, rows[index]),
        "leftpad": ((3, ROOM), {"cache_leftpad": integers(device, [17, 2])}, rows[:2]),
        "pages": ((9, 32), {"block_table": table}, rows.view(9, 32)[table].flatten(1)),
        "pages48": (
            (6, 48),
            {"block_table": table[:, :2]},
            rows.view(6, 48)[table[:, :2]].flatten(1),
        ),
    }


@pytest.mark.parametrize("layout", layouts("cpu"))
@pytest.mark.parametrize(
    ("new", "options"),
    [
        (0, {"causal": True}),
        (3, {"causal": True, "num_splits": 1, "rotary_interleaved": False}),
        (2, {}),
        (5, {"window_size": (20, -1), "num_splits": 4}),
    ],
)
def test_the_formula(device, layout, new, options):
    shape, where, slots = layouts(device)[layout]
    q, k, v, *caches = halves(device, (2, 3, 4), *[(2, new, 2)] * 2, *[(*shape, 2)] * 2)
    lengths, angles = [62, 7], normal(device, ROOM, 8)
    unused = torch.ones(3 * ROOM, dtype=torch.bool, device=device)
    starts = where["cache_leftpad"].tolist() if "cache_leftpad" in where else [0, 0]
    for row, start, length in zip(slots, starts, lengths, strict=True):
        unused[row[start:length]] = False
    flat = [x.flatten(0, 1).masked_fill_(unused[:, None, None], math.nan) for x in caches]
    after, given = [x.double() for x in flat], integers(device, lengths)
    added = (k, v, angles.cos(), angles.sin()) if new else ()
    out, lse = flash_attn_with_kvcache(
        q, *caches, *added, cache_seqlens=given, **where, **options, return_softmax_lse=True
    )
    assert given.tolist() == lengths
    interleaved = options.get("rotary_interleaved", True)
    for i, (row, start, old) in enumerate(zip(slots, starts, lengths, strict=True)):
        after[0][row[old : old + new]] = turned(k[i], angles[old : old + new], interleaved)
        after[1][row[old : old + new]] = v[i].double()
        places = torch.arange(3) * bool(options) + old
        query = turned(q[i], angles[places], interleaved).half() if new else q[i]
        used = row[start : old + new]
        left = options.get("window_size", [math.inf])[0]
        visible = band(3, len(used), left, 0 if "causal" in options else math.inf)
        expected, expected_lse = formula(query, flat[0][used], flat[1][used], visible)
        assert_near(out[i], expected)
        assert_same_lse(lse[i], expected_lse)
    torch.testing.assert_close(flat[0].double(), after[0], rtol=2**-11, atol=1e-6, equal_nan=True)
    assert_same(flat[1].double(), after[1])


def small(device):
    return halves(device, (2, 2, 4), (2, 32, 2), (2, 32, 2), (2, 2, 2), (2, 2, 2))


def test_a_length_may_be_one_number_or_none(device):
    q, k, v, *new = small(device)
    assert_near(flash_attn_with_kvcache(q, k, v), formula(q, k, v)[0])
    out, lse = flash_attn_with_kvcache(q[:1], k, v, cache_seqlens=0, return_softmax_lse=True)
    assert not out.any()
    assert lse.isposinf().all()
    out = flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=30)
    assert_same([k[:, 30:], v[:, 30:]], new)
    assert_near(out, formula(q, k, v)[0])
    with refusal(foveal.CacheFullError, "33 tokens"):
        flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=31)


def test_one_split_rules_out_the_decode_kernels(device):
    q, k, v = halves(device, (1, 1, 4), (1, 3000, 1), (1, 3000, 1))
    by_head = [x.transpose(1, 2) for x in (q, k, v)]
    decoder = foveal.explain(*by_head).kernel
    tiled = f"{TUNED}_exact" if device == "cuda" else decoder.replace("decode", "exact")
    for splits, kernel in {0: decoder, 1: tiled}.items():
        out = flash_attn_with_kvcache(q, k, v, num_splits=splits)
        assert_same(out.transpose(1, 2), foveal.attention(*by_head, kernel=kernel))


@pytest.mark.parametrize(
    ("fault", "error", "phrase"),
    [
        ({"cache_seqlens": [3, 31]}, foveal.CacheFullError, "sequence 1 would have 33 tokens"),
        ({"cache_seqlens": [3, -1]}, foveal.InvalidArgumentError, "length of -1"),
        ({"cache_batch_idx": [0, 2]}, foveal.InvalidArgumentError, "has row 2"),
        ({"cache_leftpad": [0, 12]}, foveal.InvalidArgumentError, "starts at 12"),
        ({"block_table": [[0], [-1]]}, foveal.InvalidArgumentError, "has page -1"),
        ({"cache_seqlens": [3, 19]}, foveal.InvalidArgumentError, "past the rotary tables"),
    ],
)
def test_a_sequence_at_fault_is_not_written_to(device, fault, error, phrase):
    """A CPU raises and writes nothing. A GPU is not waited for, and gives that sequence NaN."""
    q, k, v, *new = small(device)
    before, tables = [k.clone(), v.clone()], normal(device, 2, 20, 8)
    options = {name: integers(device, x) for name, x in ({"cache_seqlens": [3, 9]} | fault).items()}
    if device == "cpu":
        with refusal(error, phrase):
            flash_attn_with_kvcache(q, k, v, *new, *tables, **options)
        assert_same([k, v], before)
    else:
        out = flash_attn_with_kvcache(q, k, v, *new, *tables, **options)
        assert out[0].isfinite().all()
        assert out[1].isnan().all()
        assert_same([k[1], v[1]], [x[1] for x in before])


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"v": None}, "k goes with v"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": 33}, "cache_seqlens is 33"),
        ({"cache_seqlens": torch.tensor([1, 2, 3])}, "Pass 2 integers"),
        (
            {
                "k": None,
                "v": None,
                "rotary_cos": torch.ones(32, 8),
                "rotary_sin": torch.ones(32, 8),
            },
            "need new k",
        ),
        ({"k": torch.ones(2, 2, 2, 32), "v": torch.ones(2, 2, 2, 32)}, "one type"),
        ({"k_cache": torch.ones(32, 2, 32)}, "k_cache has shape"),
    ],
)
def test_bad_calls_are_refused(change, phrase):
    arguments = dict(zip(("q", "k_cache", "v_cache", "k", "v"), small("cpu"), strict=True))
    with refusal(foveal.InvalidArgumentError, phrase):
        flash_attn_with_kvcache(**arguments | {"cache_seqlens": 3} | change)


def test_a_gradient_is_refused_when_it_is_asked_for():
    q, *rest = small("cpu")
    out = flash_attn_with_kvcache(q.requires_grad_(), *rest, cache_seqlens=3)
    with refusal(foveal.UnsupportedError, "no backward pass"):
        out.sum().backward()


def test_a_step_compiles():
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    results = []
    for step in (flash_attn_with_kvcache, compiled):
        tensors = [*small("cpu"), *normal("cpu", 2, 32, 8)]
        results.append([step(*tensors, cache_seqlens=integers("cpu", [3, 9])), *tensors])
    assert_same(*results)


@pytest.mark.gpu
def test_a_graph_reads_the_lengths_anew():
    q, k, v, *new = small("cuda")
    lengths, twins = integers("cuda", [3, 9]), (k.clone(), v.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(q, k, v, *new, cache_seqlens=lengths)
    for _ in range(3):
        graph.replay()
        assert_same(out, flash_attn_with_kvcache(q, *twins, *new, cache_seqlens=lengths))
        lengths += 2
