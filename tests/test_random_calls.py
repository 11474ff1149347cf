"""Shapes, strides, types and features drawn together, for every kernel and so every precision."""

import dataclasses
import math
import os

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import foveal
from support.dropout import state
from support.features import (
    additive,
    integers,
    normal,
    offsets,
    random_mask,
    slopes,
    with_unseen,
)
from support.gradients import check_gradients
from support.kernels import DTYPES, FP8_DTYPES, HEAD_DIMS, TUNED
from support.layouts import (
    amid_nan,
    batch_innermost,
    dim_first,
    every_other_element,
    misaligned,
    tokens_first,
)
from support.sequences import sequences

# For each seed. On a tuned kernel nearly every example compiles a program of its own.
EXAMPLES = {"cpu": 8, TUNED: 12, "general": 100}
GRADIENT_EXAMPLES = {
    "exact": {"cpu": 5, TUNED: 4, "general": 12},
    "balanced": {"cpu": 3, TUNED: 2},
}
SEEDS = int(os.environ.get("FOVEAL_TEST_SEEDS", "4"))

# The worst of a few rows is luck, in a kernel and in the emulation. The rows with the fewest keys
# err most, and a head may have just one, so a call has many heads. A row with a single key may have
# no error to compare with, so many rows must have several.
MIN_HEADS = 32
MIN_ROWS = 512

ALIGNED = (torch.clone, tokens_first, batch_innermost, amid_nan)
AWKWARD = (misaligned, every_other_element, dim_first)


def one_of(*values):
    return st.sampled_from(values)


def sometimes(draw):
    return draw(one_of(False, False, False, True))


def lengths(least=0):
    return st.integers(least, 300) | one_of(1, 63, 64, 65, 127, 128, 129, 193, 256, 257)


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    kv_heads: int
    query_lengths: list
    key_lengths: list
    """For each sequence, if they are packed; otherwise one for the whole batch."""
    packed: bool
    spare: int

    @property
    def sequences(self):
        return len(self.query_lengths) if self.packed else self.batch

    @property
    def scores(self):
        tokens = (sum(x) + self.spare for x in (self.query_lengths, self.key_lengths))
        return (self.batch, self.heads, *tokens)


def draw_shape(draw):
    packed = sometimes(draw)
    others = draw(st.lists(st.tuples(lengths(), lengths()), max_size=3)) if packed else []
    pairs = draw(st.permutations([(draw(lengths(1)), draw(lengths(2))), *others]))
    query_lengths, key_lengths = (list(x) for x in zip(*pairs, strict=True))
    batch, group = 1 if packed else draw(st.integers(1, 3)), draw(one_of(1, 2, 3, 8))
    heads = max(MIN_HEADS, 2 * MIN_ROWS / sum(query_lengths)) / batch
    kv_heads = math.ceil(heads / group)
    spare = draw(one_of(0, 3)) if packed else 0
    return Shape(batch, kv_heads * group, kv_heads, query_lengths, key_lengths, packed, spare)


def draw_broadcast(draw, full):
    shape = [size if draw(st.booleans()) else 1 for size in full]
    while shape and shape[0] == 1 and draw(st.booleans()):
        del shape[0]
    return shape


def draw_layout(draw, x, layouts=ALIGNED[:3] + AWKWARD):
    return draw(st.sampled_from(layouts))(x) if x.ndim == 4 else x


def draw_sequences(draw, shape, device):
    options, dtype = {}, draw(one_of(torch.int32, torch.int64))
    if shape.packed:
        start = draw(st.integers(0, shape.spare))
        options["cu_seqlens"] = tuple(
            offsets(device, x, dtype, start) for x in (shape.query_lengths, shape.key_lengths)
        )
    if sometimes(draw):
        rooms = shape.key_lengths * shape.batch
        used = [room - draw(st.integers(0, room)) for room in rooms]
        options["key_lengths"] = integers(device, used, dtype)
    return options


def draw_positions(draw, shape, device):
    options = {}
    if sometimes(draw):
        options["causal"] = True
    if sometimes(draw):
        options["window"] = (draw(st.none() | lengths(1)), draw(lengths()))
    if sometimes(draw):
        table = draw_broadcast(draw, (shape.sequences, shape.heads))
        options["alibi_slopes"] = slopes(device, *table)
    if options:
        options["diagonal"] = draw(one_of("top_left", "bottom_right") | st.integers(-70, 140))
    return options


def draw_mask(draw, shape, device):
    block = (draw(one_of(1, 16, 50, 128)), draw(one_of(7, 64, 128))) if sometimes(draw) else (1, 1)
    blocks = (math.ceil(n / size) for n, size in zip(shape.scores[2:], block, strict=True))
    size = draw_broadcast(draw, (*shape.scores[:2], *blocks))
    mask = random_mask(device, *size, keep=draw(one_of(0.9, 0.5)), seed=draw(st.integers(0, 9)))
    if draw(st.booleans()):
        mask = (additive(mask) + normal(device, *size, seed=3)).to(draw(one_of(*DTYPES)))
    mask = draw_layout(draw, mask)
    return mask if block == (1, 1) else foveal.BlockMask(mask, block)


def draw_terms(draw, shape, device, dim, dtype):
    def table(heads, seed):
        return normal(device, *draw_broadcast(draw, (shape.sequences, heads)), seed=seed)

    options = {}
    if sometimes(draw):
        options["scale"] = draw(one_of(0.25, 2, -1)) * dim**-0.5
    if draw(st.booleans()):
        options["mask"] = draw_mask(draw, shape, device)
    if sometimes(draw):
        bias = normal(device, *draw_broadcast(draw, shape.scores), dtype=draw(one_of(*DTYPES)))
        options |= {"bias": draw_layout(draw, bias), "bias_before_scale": draw(st.booleans())}
    if sometimes(draw):
        options["softcap"] = draw(one_of(1.0, 5.0, 50.0))
    if sometimes(draw):
        options["sinks"] = 2 + table(shape.heads, 4)
    for seed, name in enumerate(("q_scale", "k_scale", "v_scale"), start=5):
        if dtype in FP8_DTYPES and draw(st.booleans()):
            heads = shape.heads if name == "q_scale" else shape.kv_heads
            options[name] = (table(heads, seed) / 8).exp()
    return options


def draw_call(draw, kernel):
    """Most calls have the types, head dims and layouts that tuned kernels take."""
    tuned_only = kernel.is_tuned
    shape, unusual = draw_shape(draw), sometimes(draw)
    dims = one_of(*HEAD_DIMS) | one_of(40, 72, 80, 96, 160, 192, 256)
    if unusual:
        dims |= st.integers(1, 32).map(lambda n: 8 * n) if tuned_only else st.integers(1, 512)
    dim = draw(dims)
    value_dim = draw(dims) if sometimes(draw) else dim
    dtype = draw(st.sampled_from(DTYPES + FP8_DTYPES if sometimes(draw) else DTYPES[:2]))
    hypothesis.assume(kernel.takes(dtype, dim, value_dim))
    hypothesis.assume(math.prod(shape.scores) < 2**23)
    hypothesis.assume(shape.batch * shape.kv_heads * shape.scores[3] * (dim + value_dim) < 2**23)

    options = draw_sequences(draw, shape, kernel.device)
    options |= draw_positions(draw, shape, kernel.device)
    options |= draw_terms(draw, shape, kernel.device, dim, dtype)
    q, k, v = kernel.inputs(
        *shape.scores[2:],
        batch=shape.batch,
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        dim=dim,
        value_dim=value_dim,
        dtype=torch.float32,
        seed=draw(st.integers(0, 999)),
    )
    if value_dim < 32:  # A row of few channels may cancel to nothing, and its relative error soars.
        v += 4
    k, v = with_unseen(math.nan, q, k, v, **options)
    layouts = ALIGNED + AWKWARD if unusual and not tuned_only else ALIGNED
    inputs = [draw_layout(draw, x.to(dtype), layouts) for x in (q, k, v)]
    hypothesis.assume(count_rows(lambda keys: keys > 1, *inputs, **options) >= MIN_ROWS)
    if sometimes(draw):
        options["out_dtype"] = draw(one_of(*DTYPES))
    return inputs, options


def count_rows(chosen, q, k, v, **options):
    """The rows for which `chosen(number of visible keys)` holds."""
    return sum(
        int(chosen(sequence.visible(rows).sum(3)).expand(*sequence.q.shape[:2], len(rows)).sum())
        for sequence in sequences(q, k, v, **options)
        for rows in sequence.row_chunks()
    )


def summary(x):
    if isinstance(x, foveal.BlockMask):
        return f"blocks of {x.block_size}: {summary(x.blocks)}"
    if isinstance(x, torch.Tensor) and x.dtype not in (torch.int32, torch.int64):
        return f"{x.dtype} {list(x.shape)}, strides {x.stride()}, offset {x.storage_offset()}"
    return repr(x)


def for_examples(examples, kernel, seed, check):
    """Calls `check(draw, inputs, options)` on as many calls as `examples` gives the kernel."""

    @hypothesis.seed(f"{kernel.name} {seed}")
    @hypothesis.settings(
        max_examples=examples.get(kernel.family, examples["cpu"]),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # Shrinking would compile hundreds of programs.
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        inputs, options = draw_call(data.draw, kernel)
        for name, value in (*zip("qkv", inputs, strict=True), *options.items()):
            hypothesis.note(f"{name}: {summary(value)}")
        check(data.draw, inputs, options)

    run()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_call_keeps_the_promise(kernel, seed):
    for_examples(
        EXAMPLES, kernel, seed, lambda _, inputs, options: kernel.check(*inputs, **options)
    )


@pytest.mark.kernels(precision=("exact", "balanced"))
@pytest.mark.parametrize("seed", range(max(1, SEEDS // 2)))
def test_any_calls_gradients_keep_the_promise(kernel, seed):
    def check(draw, inputs, options):
        if options.get("out_dtype") != torch.float32:  # The promise is for no coarser an output.
            options.pop("out_dtype", None)
        if draw(st.booleans()):
            options["dropout"] = draw(one_of(0.1, 0.5))
            options["dropout_state"] = state(kernel.device, draw(st.integers(0, 2**62)))
        grad_lse = normal(kernel.device, *inputs[0].shape[:3], seed=9) if sometimes(draw) else None
        check_gradients(kernel, *inputs, None, grad_lse, deterministic=sometimes(draw), **options)

    for_examples(GRADIENT_EXAMPLES[kernel.precision], kernel, f"gradients {seed}", check)
