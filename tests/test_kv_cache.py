"""`foveal.KVCache`."""

import contextlib
import copy
import itertools
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveal
from foveal import _yardstick
from support.accuracy import assert_same
from support.features import normal
from support.kernels import random_inputs
from support.refusals import refusal

# Percent of error against one causal call in float64, for N(0, 1) inputs. docs/caches.md has them.
BUDGETS = {None: 0.4, "int8": 1.1, "fp8": 4, "int4": 12}


def rotary_tables(positions, pairs, interleaved=False, dtype=torch.float32):
    angles = torch.arange(positions)[:, None] * 1e4 ** -(torch.arange(pairs) / pairs)
    return foveal.Rotary(angles.cos().to(dtype), angles.sin().to(dtype), interleaved)


def rotated(x, rotary):
    """As a product of complex numbers."""
    x, pairs = x.double().clone(), rotary.cos.shape[1]
    halves = (
        (x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
        if rotary.interleaved
        else (x[..., :pairs], x[..., pairs : 2 * pairs])
    )
    turns = torch.complex(rotary.cos.double(), rotary.sin.double())[: x.shape[2]].to(x.device)
    product = torch.complex(*halves) * turns
    halves[0].copy_(product.real)
    halves[1].copy_(product.imag)
    return x


def contents(cache):
    return cache.lengths, cache.free_pages, [cache.read(i) for i in range(len(cache.lengths))]


def tokens(tensors, begin, end):
    return [x[:, :, begin:end] for x in tensors]


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("storage", BUDGETS)
def test_token_by_token_is_one_causal_call(device, storage, page_size):
    tensors = random_inputs(device, 150, 150, heads=4, kv_heads=2)
    rotary = rotary_tables(150, 64)
    q, k, v = tensors
    expected, _ = _yardstick.reference(rotated(q, rotary), rotated(k, rotary), v, causal=True)
    outs = []
    for ends in (range(151), [0, 150], [0, 70, 71, 75, 150]):
        cache = foveal.KVCache(
            2, 150, 2, 128, device=device, storage=storage, page_size=page_size, rotary=rotary
        )
        outs.append(
            torch.cat(
                [cache.attend(*tokens(tensors, *span)) for span in itertools.pairwise(ends)], dim=2
            )
        )
        assert _yardstick.error_percent(outs[-1], expected) <= BUDGETS[storage]
        assert _yardstick.error_percent(outs[-1], outs[0].double()) <= BUDGETS[None]


@pytest.mark.parametrize(
    ("pairs", "interleaved", "dtype"), [(10, False, torch.float64), (20, True, torch.bfloat16)]
)
def test_rotary_embedding_rounds_once(device, pairs, interleaved, dtype):
    _, k, v = random_inputs(device, 1, 50, dim=40, value_dim=3, dtype=torch.float16)
    rotary = rotary_tables(64, pairs, interleaved, dtype)
    cache = foveal.KVCache(
        2, 50, 2, 40, value_dim=3, dtype=torch.float16, device=device, rotary=rotary
    )
    for span in ((0, 9), (9, 50)):
        cache.append(*tokens((k, v), *span))
    torch.testing.assert_close(
        cache.read(1)[0].double(), rotated(k, rotary)[1], rtol=2**-11, atol=1e-6
    )
    assert_same(cache.read(1)[1], v[1].float())


@pytest.mark.parametrize(
    ("storage", "group_size"), [("int8", 96), ("int8", 24), ("int4", 32), ("int4", 96), ("fp8", 96)]
)
def test_codes_are_within_half_a_step(device, storage, group_size):
    sizes = torch.logspace(-30, 30, 40, device=device)[:, None]
    k = ((normal(device, 1, 2, 40, 96) + normal(device, 40, 1, seed=3)) * sizes).bfloat16()
    k[0, 0, 3], k[0, 0, 4] = 0, 1.5
    cache = foveal.KVCache(1, 40, 2, 96, device=device, storage=storage, group_size=group_size)
    cache.append(k, -k)
    for stored, x in zip(cache.read(0), (k[0], -k[0]), strict=True):
        stored, x = (y.double().unflatten(-1, (-1, group_size)) for y in (stored, x))
        largest, spread = x.abs().amax(-1, True), x.amax(-1, True) - x.amin(-1, True)
        # bfloat16 coefficients move the middle by up to 2^-8 of itself, and widen a step by 2^-7.
        half_step = {
            "int8": (spread + largest / 128) / 254 / 2,
            "int4": spread / 15 / 2,
            "fp8": torch.maximum(x.abs() / 16, largest / 448 / 1024),
        }
        assert ((stored - x).abs() <= half_step[storage] * (1 + 2**-6)).all()


@pytest.mark.parametrize("storage", ["int8", "fp8", "int4"])
def test_rounding_has_no_bias(device, storage):
    """Over a long sequence, noise in V averages out as V does. A bias would not."""
    v = normal(device, 1, 2, 16384, 128).bfloat16()
    cache = foveal.KVCache(1, 16384, 2, 128, device=device, storage=storage)
    cache.append(v, v)
    errors = cache.read(0)[1].double() - v[0].double()
    assert errors.mean().abs() <= 4 * errors.std() / math.sqrt(errors.numel())


@pytest.mark.parametrize("storage", BUDGETS)
@pytest.mark.parametrize("spoiler", [math.nan, -math.inf])
def test_a_number_that_is_not_finite_is_not_hidden(device, storage, spoiler):
    q, k, v = random_inputs(device, 3, 3)
    v[1, 0, 0, 5] = spoiler
    out = foveal.KVCache(2, 8, 2, 128, device=device, storage=storage).attend(q, k, v)
    assert not out[1, 0, :, 5].isfinite().any()
    assert out[0].isfinite().all()
    assert out[1, 1].isfinite().all()


@pytest.mark.parametrize("storage", ["int8", "fp8", "int4"])
def test_the_largest_float16_stays_finite(device, storage):
    q, k, v = random_inputs(device, 1, 1, dim=32, dtype=torch.float16)
    v[0], v[1] = 65504 * v[0].sign(), -65504
    cache = foveal.KVCache(2, 4, 2, 32, dtype=torch.float16, device=device, storage=storage)
    torch.testing.assert_close(cache.attend(q, k, v), v, rtol=0.025, atol=0)


CHANGES = st.lists(
    st.tuples(
        st.booleans(),
        st.lists(
            st.tuples(st.integers(0, 3), st.integers(0, 45)), max_size=4, unique_by=lambda x: x[0]
        ),
    ),
    max_size=12,
)


@pytest.mark.parametrize("page_size", [None, 16])
def test_any_changes_keep_the_books(device, page_size):
    @settings(
        max_examples=40 if device == "cpu" else 10, deadline=None, derandomize=True, database=None
    )
    @given(CHANGES)
    def check(changes):
        pages = page_size and 9
        cache = foveal.KVCache(
            4, 70, 1, 8, dtype=torch.float32, device=device, page_size=page_size, pages=pages
        )
        model = [torch.empty(1, 0, 8, device=device)] * 4
        for seed, (grows, pairs) in enumerate(changes):
            rows, counts = [row for row, _ in pairs], [count for _, count in pairs]
            new = normal(device, 1, 1, sum(counts), 8, seed=seed)
            after = model.copy()
            for row, part in zip(rows, new[0].split(counts, dim=1), strict=True):
                after[row] = (
                    torch.cat([model[row], part], 1) if grows else model[row][:, : part.shape[1]]
                )
            sizes = [x.shape[1] for x in after]
            fits = max(sizes) <= 70 and (not pages or sum(-(-x // 16) for x in sizes) <= pages)
            with contextlib.nullcontext() if fits else pytest.raises(foveal.CacheFullError):
                if grows:
                    cache.append(
                        new, -new, sequences=rows, cu_seqlens=[0, *itertools.accumulate(counts)]
                    )
                else:
                    cache.truncate(counts, rows)
            model = after if fits else model
            assert_same([cache.read(row) for row in range(4)], [(x, -x) for x in model])
            assert cache.free_pages == (
                pages - sum(-(-x.shape[1] // 16) for x in model) if pages else 0
            )

    check()


@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("sequences", [None, [2, 0, 1]], ids=["all", "named"])
def test_packed_tokens_go_to_their_own_sequences(device, page_size, sequences):
    tensors = random_inputs(device, 90, 90, batch=1, dim=64)
    cache = foveal.KVCache(3, 128, 2, 64, device=device, page_size=page_size)
    ends = [0, 1, 80, 90]
    out = cache.attend(*tensors, sequences=sequences, cu_seqlens=ends)
    for row, span in zip(sequences or range(3), itertools.pairwise(ends), strict=True):
        q, k, v = tokens(tensors, *span)
        expected, _ = _yardstick.reference(q, k, v, causal=True)
        assert _yardstick.error_percent(*tokens([out], *span), expected) <= BUDGETS[None]
        assert_same(cache.read(row), (k[0].float(), v[0].float()))


def small_cache(device, **options):
    cache = foveal.KVCache(2, 40, 2, 32, device=device, storage="int8", **options)
    cache.append(*random_inputs(device, 1, 16, dim=32)[1:])
    return cache


@pytest.mark.parametrize(
    ("count", "arguments", "error", "phrase"),
    [
        (25, {}, foveal.CacheFullError, "would have 41 tokens"),
        (17, {}, foveal.CacheFullError, "needs 4 more pages than the 2 in use"),
        (1, {"sequences": [0, 2]}, foveal.InvalidArgumentError, "sequences[1] is 2"),
        (1, {"sequences": [-1, 1]}, foveal.InvalidArgumentError, "sequences[0] is -1"),
        (1, {"sequences": [1, 1]}, foveal.InvalidArgumentError, "holds 1 twice"),
        (1, {"sequences": [1]}, foveal.InvalidArgumentError, "Pass 2 integers"),
        (1, {"sequences": [0.0, 1.0]}, foveal.InvalidArgumentError, "list of integers"),
        (1, {"cu_seqlens": [0, 1, 1]}, foveal.InvalidArgumentError, "batch of 1"),
        (1, {"softcap": -1}, foveal.InvalidArgumentError, "softcap"),
        (1, {"kernel": "none"}, foveal.InvalidArgumentError, "none"),
        (1, {"key_lengths": None}, TypeError, "key_lengths"),
    ],
)
def test_a_refused_call_changes_nothing(device, count, arguments, error, phrase):
    cache = small_cache(device, page_size=16, pages=5)
    before = contents(cache)
    with refusal(error, phrase):
        cache.attend(*random_inputs(device, count, count, dim=32), **arguments)
    assert_same(contents(cache), before)
    assert cache.attend(*random_inputs(device, 1, 1, dim=32)).isfinite().all()


@pytest.mark.parametrize("ends", [[0, 9, 5], [-1, 2, 3], [0, 2, 10]])
def test_bad_offsets_are_refused(device, ends):
    cache = small_cache(device)
    before = contents(cache)
    with refusal(foveal.InvalidArgumentError, "cu_seqlens holds"):
        cache.attend(*random_inputs(device, 9, 9, batch=1, dim=32), cu_seqlens=ends)
    assert_same(contents(cache), before)


def test_a_bad_page_is_refused(device):
    cache = small_cache(device, page_size=32)
    cache._table[1, 0] = 99
    tensors = random_inputs(device, 1, 1, dim=32)
    for change in (lambda: cache.attend(*tensors, sequences=[0, 1]), lambda: cache.truncate(0)):
        with refusal(foveal.InvalidArgumentError, "has page 99"):
            change()
    assert cache.lengths.tolist() == [16, 16]


@pytest.mark.parametrize(
    ("operand", "change", "phrase"),
    [
        (0, lambda x: x.repeat(1, 1, 2, 1), "as many tokens as k"),
        (0, lambda x: x.float(), "q is float32"),
        (0, lambda x: x[:, :1], "heads"),
        (1, lambda x: x.half(), "in torch.bfloat16"),
        (1, lambda x: x[:, :1], "must be [2, 2, 1, 32]"),
        (2, lambda x: x[..., :8], "must be [2, 2, 1, 32]"),
        (2, lambda x: None, "v is"),
    ],
)
def test_tokens_that_do_not_fit_are_refused(device, operand, change, phrase):
    cache, tensors = small_cache(device), random_inputs(device, 1, 1, dim=32)
    tensors[operand] = change(tensors[operand])
    with refusal(foveal.InvalidArgumentError, phrase):
        cache.attend(*tensors)
    assert cache.lengths.tolist() == [16, 16]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"page_size": 24}, "power of two"),
        ({"pages": 4}, "page_size too"),
        ({"pages": 0, "page_size": 16}, "pages is 0"),
        ({"storage": "int2"}, "storage is 'int2'"),
        ({"storage": "int4", "group_size": 4}, "multiple of 8"),
        ({"group_size": 8}, "storage too"),
        ({"dtype": torch.int8}, "storage="),
        ({"rotary": rotary_tables(39, 16)}, "at least 40"),
        ({"rotary": rotary_tables(40, 17)}, "at most 16"),
        ({"rotary": torch.ones(40, 16)}, "foveal.Rotary"),
    ],
)
def test_bad_caches_are_refused(options, phrase):
    with refusal(foveal.InvalidArgumentError, phrase):
        foveal.KVCache(2, 40, 2, 32, **options)


def test_a_copy_goes_its_own_way(device):
    with torch.inference_mode():
        cache = small_cache(device, page_size=16)
    before, twin = contents(cache), copy.deepcopy(cache)
    assert_same(contents(twin), before)
    twin.truncate(torch.tensor(0, device=device))
    twin.append(*random_inputs(device, 1, 20, dim=32, seed=1)[1:])
    assert_same(contents(cache), before)
    with refusal(foveal.UnsupportedError, "no stored format"):
        pickle.dumps(cache)


def test_a_step_compiles_once(device):
    caches = [small_cache(device, page_size=16, rotary=rotary_tables(40, 16)) for _ in range(2)]
    step = torch.compile(caches[0].attend, fullgraph=True, backend="aot_eager")
    for seed in range(20):
        tensors = random_inputs(device, 1, 1, dim=32, seed=seed)
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            assert_same(step(*tensors), caches[1].attend(*tensors))
    assert_same(*map(contents, caches))


def test_a_compiled_step_is_one_operator_that_undoes_itself(device):
    """Inductor changes the cache in place, as the recorded operator does here."""
    cache, graphs = small_cache(device, page_size=16), []
    before, tensors = contents(cache), random_inputs(device, 1, 1, dim=32)
    step = torch.compile(
        cache.attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    with refusal(foveal.InvalidArgumentError, "softcap"):
        step(*tensors, softcap=-1.0)
    assert graphs[0].code.count("torch.ops.foveal.") == 1
    assert_same(contents(cache), before)
    out, expected = torch.empty_like(tensors[0]), copy.deepcopy(cache).attend(*tensors)
    assert step(*tensors, out=out) is out
    assert_same(out, expected)


@pytest.mark.parametrize("options", [{}, {"page_size": 16, "pages": 16}], ids=["slots", "pages"])
def test_a_prompts_workspace_does_not_grow_with_max_tokens(device, options):
    tensors = random_inputs(device, 100, 100, dim=32)
    forcing = {"precision": "fast", "kernel": foveal.explain(*tensors).kernel[:-5] + "fast"}
    outs = [
        foveal.KVCache(2, tokens, 2, 32, device=device, **options).attend(
            *tensors, workspace_limit=2**21, **forcing
        )
        for tokens in (128, 2**18)
    ]
    assert_same(*outs)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [None, 16])
def test_eager_steps_do_not_wait_while_there_is_room(page_size):
    cache = foveal.KVCache(2, 64, 2, 32, device="cuda", storage="int8", page_size=page_size)
    tensors = random_inputs("cuda", 1, 1, dim=32)
    cache.check = lambda: pytest.fail("it waited")
    for _ in range(64):
        cache.attend(*tensors)
    assert cache.lengths.tolist() == [64, 64]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"page_size": 16}], ids=["slots", "pages"])
def test_one_graph_serves_every_step_until_the_cache_is_full(options):
    cache, twin = (small_cache("cuda", rotary=rotary_tables(40, 16), **options) for _ in range(2))
    tensors = random_inputs("cuda", 1, 1, dim=32)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cache.attend(*tensors)
    for _ in range(24):
        for x in tensors:
            x.normal_()
        graph.replay()
        assert_same(out, twin.attend(*tensors))
    cache.check()
    graph.replay()
    assert out.isnan().all()
    with refusal(foveal.CacheFullError, "would have 41 tokens"):
        cache.check()
    assert_same(contents(cache), contents(twin))
    cache.truncate(3)
    graph.replay()
    assert out.isfinite().all()
    assert cache.lengths.tolist() == [4, 4]
