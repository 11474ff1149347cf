"""Every forward kernel reads every layout and type of cache."""

import pytest
import torch

import foveal
from support.accuracy import assert_accurate, assert_same
from support.caches import CODES, LAYOUTS, cache_of, check_cached, check_packed, pack_int4
from support.features import normal, random_mask, slopes
from support.kernels import DECODERS, KERNELS, over, random_inputs
from support.refusals import refusal

every_kernel = over(DECODERS + KERNELS)
LENGTHS = [300, 0, 129, 16]
CAUSAL = {"causal": "bottom_right"}


def inputs(kernel, **sizes):
    queries = 3 if kernel in DECODERS else 70
    return kernel.inputs(queries, max(LENGTHS), batch=len(LENGTHS), heads=4, kv_heads=2, **sizes)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(kernel, layout):
    check_cached(kernel, *inputs(kernel), LENGTHS, layout, **CAUSAL)


@every_kernel
@pytest.mark.parametrize(
    ("codes", "layout", "dtype", "dim", "value_dim"),
    [
        ("e4m3", "pages16", torch.bfloat16, 128, 128),
        ("int8", "slots", torch.float16, 64, 64),
        ("int4x4", "pages64", torch.bfloat16, 128, 128),
        (("int8x2", "int4"), "starts", torch.bfloat16, 80, 40),
        (("wide", "e5m2-bare"), "indexed", torch.float16, 256, 256),
        (("int4", "e4m3"), "pages256", torch.float32, 24, 8),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, tuple) else None,
)
def test_codes(kernel, codes, layout, dtype, dim, value_dim):
    q, k, v = inputs(kernel, dtype=dtype, dim=dim, value_dim=value_dim)
    check_cached(kernel, q, k, v, LENGTHS, layout, codes, **CAUSAL)


@over(DECODERS)
@pytest.mark.parametrize("codes", list(CODES)[1:])
@pytest.mark.parametrize("dim", [32, 96, 256])
def test_decoding_codes_of_other_widths(kernel, codes, dim):
    check_cached(kernel, *inputs(kernel, dim=dim), LENGTHS, "pages16", codes, **CAUSAL)


@every_kernel
@pytest.mark.parametrize(("layout", "codes"), [("pages16", "wide"), ("pages256", "int8")])
def test_windows_and_score_terms(kernel, layout, codes):
    terms = {
        "alibi_slopes": slopes(kernel.device, 4, 4),
        "sinks": normal(kernel.device, 4),
        "softcap": 5,
    }
    check_cached(kernel, *inputs(kernel), LENGTHS, layout, codes, window=(90, 0), **CAUSAL, **terms)


@every_kernel
def test_a_mask_counts_keys_along_the_row(kernel):
    q, k, v = kernel.inputs(5, 320, batch=4, heads=4, kv_heads=2)
    mask = random_mask(kernel.device, 4, 1, 5, 320)
    check_cached(kernel, q, k, v, LENGTHS, "pages16", "e4m3", mask=mask)


@every_kernel
@pytest.mark.parametrize(
    ("layout", "codes"),
    [("pages16", "wide"), ("indexed", "int8"), ("pool", "wide"), ("pool", "int4")],
)
def test_prefill_and_decoding_in_one_call(kernel, layout, codes):
    q, k, v = kernel.inputs(150, 300, batch=5, heads=4, kv_heads=2)
    check_packed(kernel, q, k, v, [150, 1, 0, 1, 7], [300, 257, 40, 1, 0], layout, codes, **CAUSAL)


@every_kernel
def test_fp8_queries_and_pages_with_a_scale_for_each_head(kernel):
    q, k, v = inputs(kernel, dtype=torch.float8_e4m3fn)
    scales = {f"{name}_scale": slopes(kernel.device, 2) ** 0.2 for name in "kv"}
    check_cached(kernel, q, k, v, LENGTHS, "pages16", **scales, **CAUSAL)


@every_kernel
def test_codes_with_a_scale_for_each_head(kernel):
    q, k, v = inputs(kernel)
    scales = {f"{name}_scale": slopes(kernel.device, 4, 2) ** 0.2 for name in "kv"}
    check_cached(kernel, q, k, v, LENGTHS, "pages16", "e5m2-bare", **scales, **CAUSAL)


@every_kernel
@pytest.mark.parametrize("layout", ["slots", "pages16"])
def test_unused_slots_have_no_effect(kernel, layout):
    lengths = [32, 64, 96, 48]
    q, k, v = kernel.inputs(1, 128, batch=4, heads=4, kv_heads=2)
    plain, stored, where = cache_of(k, v, lengths, layout, "wide", kernel.device)
    assert all(x.isnan().any() for x in stored)
    results = kernel(q, *stored, return_lse=True, **where)
    assert_same(results, kernel(q, *(x.nan_to_num(0) for x in stored), return_lse=True, **where))
    assert_accurate(*results, q, *plain, kernel.precision, key_lengths=where["key_lengths"])


@over(DECODERS + [kernel for kernel in KERNELS if kernel.precision == "exact"])
@pytest.mark.parametrize("groups", [1, 4])
def test_int4_rows_that_begin_with_their_coefficients(kernel, groups):
    """As xFormers packs them. The products are exact in float16."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(16, (2, 2, 200, 2, 128), generator=generator)
    scale = torch.randint(33, 64, (2, 2, 200, 2, groups, 1), generator=generator) / 256
    shift = torch.randint(-500, -300, scale.shape, generator=generator) / 256
    words = torch.cat([scale, shift], -1).half().flatten(-2).view(torch.int32)
    k, v = torch.cat([words, pack_int4(codes)], -1).to(kernel.device).transpose(2, 3)
    plain = (codes.unflatten(-1, (groups, -1)) * scale + shift).flatten(-2).half()
    q = normal(kernel.device, 2, 8, 1, 128, dtype=torch.float16)
    results = kernel(
        q,
        k[..., groups:],
        v[..., groups:],
        k_coefficients=k[..., :groups].view(torch.float16),
        v_coefficients=v[..., :groups].view(torch.float16),
        return_lse=True,
    )
    assert_accurate(*results, q, *plain.to(kernel.device).transpose(2, 3), "exact")


def paged_call(device, codes="int8"):
    q, k, v = random_inputs(device, 1, 100, batch=3, dim=32)
    _, (k, v), where = cache_of(k, v, [100, 20, 64], "pages64", codes, device)
    return {"q": q, "k": k, "v": v, **where}


def with_entry(name, index, value):
    def spoil(call):
        call[name][index] = value

    return spoil


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (with_entry("page_table", (4, 1), 10**6), "page_table[4, 1] is 1000000"),
        (with_entry("page_table", (3, 1), -1), "page_table[3, 1] is -1"),
        (with_entry("cache_index", 2, 5), "cache_index[2] is 5"),
        (with_entry("key_starts", 0, -1), "key_starts[0] is -1"),
        (with_entry("key_lengths", 1, 256), "key_lengths[1] is 256"),
    ],
)
def test_bad_indices_are_refused_when_checked(device, spoil, phrase, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    spoil(call := paged_call(device))
    with refusal(foveal.InvalidArgumentError, phrase):
        foveal.attention(**call)


@pytest.mark.parametrize(
    ("name", "change", "phrase"),
    [
        ("page_table", lambda x: x.float(), "page_table is float32"),
        ("page_table", lambda x: x.expand(2, -1, -1), "must be [rows, pages]"),
        ("page_table", lambda x: x[:0], "in 0 rows"),
        ("cache_index", lambda x: None, "must be [3, pages]"),
        ("cache_index", lambda x: x[:2], "cache_index"),
        ("key_starts", lambda x: x[:2], "key_starts"),
        ("k_coefficients", lambda x: None, "codes mean nothing alone"),
        ("k_coefficients", lambda x: x.float(), "k_coefficients is float32"),
        ("v_coefficients", lambda x: x[:, :, :3], "v_coefficients is"),
        ("v_coefficients", lambda x: x.repeat(1, 1, 1, 3), "equal groups of the 32 channels"),
        ("v", lambda x: x.bfloat16(), "v_coefficients are for codes"),
        ("q", lambda x: x[..., :16], "the same head dim"),
    ],
)
def test_refusals(name, change, phrase):
    call = paged_call("cpu")
    with refusal(foveal.InvalidArgumentError, phrase):
        foveal.attention(**call | {name: change(call[name])})


@pytest.mark.parametrize("page", [8, 48])
def test_a_page_is_a_power_of_two_from_16(page):
    call = paged_call("cpu", "wide")
    with refusal(foveal.InvalidArgumentError, "power of two from 16"):
        foveal.attention(**call | {name: call[name][:, :, :page] for name in "kv"})


def test_there_is_no_gradient_through_a_cache():
    call = paged_call("cpu")
    call["q"].requires_grad_()
    with refusal(foveal.UnsupportedError, "no backward pass with page_table"):
        foveal.attention(**call)
