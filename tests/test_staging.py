"""Q, K and V that are quantised ahead of attention."""

import math
import re

import pytest
import torch

import foveal
from foveal import quantize
from support import layouts
from support.accuracy import assert_accurate, assert_same
from support.features import normal
from support.kernels import DTYPES, random_inputs, reader_of
from support.staging import (
    QUANTISERS,
    check_same_bits,
    cpu_only,
    eight_bit,
    fast_only,
    relative_error,
    stage,
    unstaged,
)

pytestmark = eight_bit


@pytest.mark.parametrize("names", ["q", "k", "v", "qk", "qv", "kv", "qkv"])
def test_every_mix_gives_the_bits_of_one_call(kernel, names):
    q, k, v = kernel.inputs(heads=4, kv_heads=2)
    assert_accurate(*check_same_bits(kernel, q, k, v, names), q, k, v, kernel.precision)


@pytest.mark.parametrize("names", ["kv", "qkv"])
def test_the_bits_are_the_same_with_large_and_drifting_means(kernel, names):
    q, k, v = kernel.inputs(keys=2200, batch=1)
    drift = torch.linspace(0, 3, 2200, device=k.device)[:, None]
    k = (k + normal(k.device, 128) * (8 + drift)).to(k.dtype)
    v = v + 5
    v[:, :, 0] *= 0.001  # As a sink's value is.
    check_same_bits(kernel, q + 1, k, v, names)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 2.0])
def test_a_quantised_query_serves_any_scale(kernel, scale):
    check_same_bits(kernel, *kernel.inputs(), scale=scale)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (7, 127), (129, 128), (65, 129), (257, 513)])
def test_ragged_tails(kernel, queries, keys):
    check_same_bits(kernel, *kernel.inputs(queries, keys))


@cpu_only
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "value_dim"), [(1, 3), (40, 72), (64, 256), (200, 17), (1024, 8)])
def test_any_type_and_head_dim(kernel, dtype, dim, value_dim):
    check_same_bits(kernel, *kernel.inputs(33, 150, dim=dim, value_dim=value_dim, dtype=dtype))


@cpu_only
@pytest.mark.parametrize("exponent", [-130, -60, 60, 120])
def test_tiny_and_huge_magnitudes(kernel, exponent):
    q, k, v = kernel.inputs(33, 150, dtype=torch.float32)
    check_same_bits(kernel, q * 2.0 ** -max(exponent, -120), k * 2.0**exponent, v * 2.0**exponent)


@pytest.mark.parametrize("arrange", [layouts.tokens_first, layouts.amid_nan])
def test_the_words_do_not_depend_on_the_strides(kernel, arrange):
    inputs = kernel.inputs()
    arranged = [arrange(x) for x in inputs]
    check_same_bits(kernel, *arranged)
    for quantiser, x, other in zip(QUANTISERS.values(), inputs, arranged, strict=True):
        assert_same(*(quantiser(y, layout=kernel.layout)._words for y in (x, other)))


@fast_only
@pytest.mark.parametrize("name", QUANTISERS)
def test_every_word_is_written(kernel, name, monkeypatch):
    x = kernel.inputs(131, 1)[0]
    options = {} if name == "q" else {"mask": torch.arange(131, device=x.device) < 100}
    words = []
    for filler in (0, 85):

        def new_filled(self, size, *, dtype, filler=filler):
            shape = [size] if isinstance(size, int) else size
            return self.new_full(shape, filler, dtype=dtype)

        monkeypatch.setattr(torch.Tensor, "new_empty", new_filled)
        words.append(QUANTISERS[name](x, layout=kernel.layout, **options)._words)
    assert_same(*words)


@cpu_only
@fast_only
@pytest.mark.parametrize(("heads", "tokens"), [(1, 2001), (70, 150)])
def test_every_thread_count_gives_the_same_words(kernel, set_threads, heads, tokens):
    inputs = kernel.inputs(tokens, tokens, batch=1, heads=heads)
    words = []
    for threads in (1, 3):
        set_threads(threads)
        words.append([x._words for x in stage(kernel, *inputs)])
    assert_same(*words)


@pytest.mark.usefixtures("much_memory")
@fast_only
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "tokens"])
def test_strides_of_2_to_the_30(kernel, axis):
    x = kernel.inputs(5, 5, batch=5, heads=5)[0]
    strides = list(x.stride())
    strides[axis] = 2**30
    view = x.new_empty(2**32 + x.numel()).as_strided(x.shape, strides).copy_(x)
    for quantiser in QUANTISERS.values():
        assert_same(*(quantiser(y, layout=kernel.layout)._words for y in (x, view)))


# Masks and other options.


@pytest.mark.parametrize("empty", ["queries", "keys", "batch", "heads"])
def test_empty_tensors(kernel, empty):
    inputs = kernel.inputs(**{empty: 0})
    staged = stage(kernel, *inputs)
    assert_same(kernel(*staged, return_lse=True), kernel(*inputs, return_lse=True))
    assert staged[1].dequantize().shape == inputs[1].shape


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", QUANTISERS)
def test_nan_and_infinity_are_never_hidden_and_stay_in_their_head(kernel, name, poison):
    inputs = dict(zip("qkv", kernel.inputs(), strict=True))
    clean, _ = kernel(*stage(kernel, **inputs), return_lse=True)
    inputs[name][1, 1, 70, 9] = poison
    out, _ = kernel(*stage(kernel, **inputs), return_lse=True)
    assert_same(out.isfinite(), kernel(**inputs, return_lse=True)[0].isfinite())
    assert not out[1, 1, 70, 9].isfinite()
    out[1, 1] = clean[1, 1]
    assert_same(out, clean)


@cpu_only
@fast_only
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", QUANTISERS)
def test_dequantize_hides_no_nan_or_infinity(kernel, name, poison):
    x = kernel.inputs()[0]
    x[1, 1, 70, 9] = poison
    numbers = QUANTISERS[name](x, layout=kernel.layout).dequantize()
    assert not numbers[1, 1, 70, 9].isfinite()
    assert numbers[0].isfinite().all()


# Outputs and views.


@pytest.mark.parametrize("names", ["kv", "qkv"])
def test_the_output_may_replace_the_original_q(kernel, names):
    q, k, v = map(layouts.tokens_first, kernel.inputs())
    expected, _ = kernel(*unstaged(kernel, q, k, v), return_lse=True)
    assert kernel(*stage(kernel, q, k, v, names), out=q, return_lse=True)[0] is q
    assert_same(q, expected)


def test_groups_of_heads_fill_one_output(kernel):
    inputs = kernel.inputs(heads=6, kv_heads=3)
    q, k, v = stage(kernel, *inputs)
    out = layouts.tokens_first(torch.full_like(inputs[0], math.nan))
    for first, end in ((0, 1), (1, 3)):
        heads, kv_heads = slice(2 * first, 2 * end), slice(first, end)
        kernel(q[:, heads], k[:, kv_heads], v[:, kv_heads], out=out[:, heads], return_lse=True)
    assert_same(out, kernel(*unstaged(kernel, *inputs), return_lse=True)[0])


@pytest.mark.parametrize(
    "index", [slice(1, 2), slice(None, None, 2), (slice(1, 3), slice(1, None, 2))], ids=str
)
def test_slices_of_the_batch_and_the_heads(kernel, index):
    inputs = kernel.inputs(batch=3, heads=4)
    staged = stage(kernel, *inputs)
    whole = kernel(*staged, return_lse=True)
    parts = kernel(*(x[index] for x in staged), return_lse=True)
    assert_same(parts, tuple(x[index] for x in whole))
    assert_same(staged[1][index].dequantize(), staged[1].dequantize()[index])


def test_one_item_expands_over_a_batch(kernel):
    q, k, v = kernel.inputs(batch=3)
    k, v = k[:1], v[:1]
    _, key, value = stage(kernel, q, k, v, "kv")
    k, v = (x.expand(3, -1, -1, -1) for x in (k, v))
    value = value.expand(3) if kernel.precision == "fast" else v
    expected = kernel(*unstaged(kernel, q, k, v), return_lse=True)
    assert_same(kernel(q, key.expand(3), value, return_lse=True), expected)


@fast_only
@pytest.mark.parametrize("dim", [40, 128])
@pytest.mark.parametrize("name", QUANTISERS)
def test_a_quantised_tensor_is_small_and_close_to_the_tensor(kernel, name, dim):
    x = kernel.inputs(1000, 1, dim=dim, dtype=torch.float16)[0]
    mean = 3 * normal(x.device, dim, dtype=x.dtype)
    x += mean
    staged = QUANTISERS[name](x, layout=kernel.layout)
    numbers = staged.dequantize()
    assert (staged.shape, staged.dtype, staged.device) == (x.shape, x.dtype, x.device)
    assert (numbers.shape, numbers.dtype, numbers.device) == (x.shape, x.dtype, x.device)
    assert staged.layout == kernel.layout
    # Of normal numbers, E4M3 loses 2.7%, and INT8 with a step of 5 / 127 loses 1.1%.
    centre = mean if name == "k" else 0  # K's mean must cost nothing.
    assert relative_error(numbers - centre, x - centre) < (0.03 if name == "v" else 0.012)
    assert dim < 128 or staged.nbytes < 1.3 * x.numel()


def test_the_planner_takes_the_strictest_precision_that_the_operands_allow(device):
    q, k, v = random_inputs(device)
    key = quantize.key(k)
    family = reader_of(key.layout).family
    assert foveal.explain(q, key, v).kernel == f"{family}_balanced"
    assert foveal.explain(q, key, quantize.value(v)).kernel == f"{family}_fast"


def test_a_compiled_function_may_stage():
    def attend(q, k, v):
        key = quantize.key(2 * k)[:, 1:]
        return foveal.attention(quantize.query(q[:, 1:]), key, quantize.value(v[:, 1:])) + 1

    inputs = random_inputs("cpu")
    torch.compiler.reset()
    assert_same(torch.compile(attend, backend="aot_eager")(*inputs), attend(*inputs))


# Refusals.


@pytest.mark.parametrize("which", ["q", "qk"])
def test_a_staged_call_in_pieces_gives_the_same_bits(kernel, which):
    operands = stage(kernel, *kernel.inputs(100, 1000, heads=6, kv_heads=3), which)
    expected = kernel(*operands, return_lse=True)
    limit = 0
    try:
        kernel(*operands, return_lse=True, workspace_limit=limit)
    except foveal.UnsupportedError as error:
        limit = int(re.search(r"needs (\d+)", str(error))[1])
    assert_same(kernel(*operands, return_lse=True, workspace_limit=limit), expected)
