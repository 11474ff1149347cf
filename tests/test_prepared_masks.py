"""A prepared mask gives the bits that the mask itself gives."""

import dataclasses
import io
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.bias import causal_upper_left

import foveal
from support.accuracy import assert_same
from support.features import additive, integers, normal, offsets, random_mask, with_unseen
from support.kernels import DTYPES, random_inputs
from support.layouts import batch_innermost, dim_first, every_other_element, misaligned
from support.refusals import refusal

SCORES = BATCH, HEADS, QUERIES, KEYS = 2, 4, 300, 700


def patchy(device, *shape, block=(1, 1), seed=0):
    """Patches of scores that are hidden, shown or random, and large enough to hold whole tiles."""
    *outer, rows, columns = shape
    patch_rows = torch.arange(rows) * block[0] // 100
    patch_columns = torch.arange(columns) * block[1] // 270
    matrices = torch.arange(math.prod(outer)).view(*outer, 1, 1)
    kinds = (matrices + patch_rows[:, None] // 2 + patch_columns + seed) % 3
    kinds[..., patch_rows == 1, :] %= 2
    return ((kinds == 1) | (kinds == 2) & random_mask("cpu", *shape)).to(device)


def in_blocks(device, block, queries=QUERIES, keys=KEYS):
    shape = HEADS, -(-queries // block[0]), -(-keys // block[1])
    return foveal.BlockMask(patchy(device, *shape, block=block), block)


@pytest.fixture
def inputs(kernel):
    return kernel.inputs(QUERIES, KEYS, batch=BATCH, heads=HEADS, kv_heads=2, dim=64)


def small(device, queries=150, keys=400, **shape):
    return random_inputs(device, queries, keys, **{"heads": 2, "dim": 64} | shape)


def check_same_bits(attend, inputs, mask, **options):
    expected = attend(*inputs, mask=mask, return_lse=True, **options)
    prepared = foveal.prepare_mask(mask)
    assert_same(attend(*inputs, mask=prepared, return_lse=True, **options), expected)


@pytest.mark.parametrize(
    "shape",
    [
        SCORES,
        (QUERIES, KEYS),
        (HEADS, QUERIES, KEYS),
        (BATCH, 1, QUERIES, KEYS),
        (BATCH, 1, 1, KEYS),
        (HEADS, QUERIES, 1),
        (BATCH, HEADS, 1, 1),
    ],
    ids=str,
)
def test_boolean_masks_that_broadcast(kernel, inputs, shape):
    mask = patchy(kernel.device, *shape)
    check_same_bits(kernel, inputs, mask)
    check_same_bits(kernel, inputs, mask.expand(SCORES))


@pytest.mark.parametrize("mask_dtype", DTYPES)
def test_additive_masks(kernel, inputs, mask_dtype):
    mask = additive(patchy(kernel.device, HEADS, QUERIES, KEYS), mask_dtype)
    mask[0, 7, 400] = 1.5
    mask[1, :64, :128] = -0.0
    mask[2, 64:128, :128] = torch.finfo(mask_dtype).min
    mask[3, 299, 699] = math.nan
    check_same_bits(kernel, inputs, mask)


@pytest.mark.parametrize("block", [(128, 128), (64, 256), (7, 5), (100, 1), (1, 130), (999, 999)])
def test_block_masks(kernel, inputs, block):
    mask = in_blocks(kernel.device, block)
    check_same_bits(kernel, inputs, mask)
    check_same_bits(kernel, inputs, foveal.BlockMask(additive(mask.blocks), block))


@pytest.mark.parametrize("layout", [batch_innermost, dim_first, every_other_element, misaligned])
def test_strided_masks(kernel, inputs, layout):
    check_same_bits(kernel, inputs, layout(patchy(kernel.device, *SCORES)))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": "bottom_right"},
        {"window": (70, 30), "diagonal": 333},
        {"window": (200, 0), "diagonal": -40},
    ],
    ids=str,
)
def test_windows_move_a_sequence_off_the_summarys_grid(kernel, inputs, options):
    lengths = integers(kernel.device, [KEYS, 517])
    check_same_bits(kernel, inputs, patchy(kernel.device, *SCORES), key_lengths=lengths, **options)


@pytest.mark.parametrize("options", [{}, {"window": (90, 9), "diagonal": "bottom_right"}], ids=str)
def test_packed_sequences(kernel, inputs, options):
    inputs = [x[:1] for x in inputs]
    starts = (
        offsets(kernel.device, [37, 0, 150, 90], start=5),
        offsets(kernel.device, [100, 31, 400, 150]),
    )
    for mask in (patchy(kernel.device, HEADS, QUERIES, KEYS), in_blocks(kernel.device, (24, 48))):
        check_same_bits(kernel, inputs, mask, cu_seqlens=starts, **options)


def test_with_score_terms(kernel, inputs):
    bias = normal(kernel.device, HEADS, 1, KEYS).masked_fill(
        random_mask(kernel.device, KEYS), -math.inf
    )
    check_same_bits(kernel, inputs, patchy(kernel.device, QUERIES, KEYS), bias=bias, softcap=4.0)


@pytest.mark.parametrize("query", [0, 63, 64, 191, 192, QUERIES - 1])
def test_a_key_that_one_query_of_one_head_sees_is_the_only_one_read(kernel, inputs, query):
    mask = torch.zeros(HEADS, QUERIES, KEYS, dtype=torch.bool, device=kernel.device)
    mask[1, query, 383] = mask[2, query, 384] = True
    spoiled = with_unseen(math.nan, *inputs, mask=mask)
    prepared = foveal.prepare_mask(mask)
    assert_same(kernel(inputs[0], *spoiled, mask=prepared), kernel(*inputs, mask=mask))


@pytest.mark.kernels(device="cpu")
def test_tiles_that_the_summary_settles_are_not_read(kernel, inputs):
    mask = torch.ones(QUERIES, KEYS, dtype=torch.bool)
    mask[:128, 256:] = False
    prepared = foveal.prepare_mask(mask)
    prepared._mask[:128] = ~mask[:128]
    assert_same(kernel(*inputs, mask=prepared), kernel(*inputs, mask=mask))


def test_one_mask_serves_any_heads_types_and_precision(device):
    mask = patchy(device, 150, 400)
    prepared = foveal.prepare_mask(mask)
    for heads, dtype, precision in [(1, torch.float16, "exact"), (6, torch.bfloat16, "fast")]:
        inputs = small(device, heads=heads, dtype=dtype)
        results = [foveal.attention(*inputs, mask=x, precision=precision) for x in (prepared, mask)]
        assert_same(*results)


@pytest.mark.parametrize("shape", [(0, 400), (150, 0), (0, 0)], ids=str)
def test_empty_masks(device, shape):
    inputs = small(device, *shape)
    check_same_bits(foveal.attention, inputs, torch.ones(shape, dtype=torch.bool, device=device))
    check_same_bits(foveal.attention, inputs, torch.zeros((), device=device).expand(shape))


@pytest.mark.parametrize("shape", [(), (400,)], ids=str)
def test_masks_with_few_axes(device, shape):
    check_same_bits(foveal.attention, small(device), random_mask(device, *shape, keep=0.9))


def test_checking_lengths_leaves_the_summary_where_it_is(device, monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    lengths = integers(device, [400, 77])
    check_same_bits(foveal.attention, small(device), patchy(device, 150, 400), key_lengths=lengths)


def test_it_is_a_snapshot(device):
    inputs, mask, block = small(device), patchy(device, 75, 200, block=(2, 2)), [2, 2]
    expected = foveal.attention(*inputs, mask=foveal.BlockMask(mask, block))
    prepared = foveal.prepare_mask(foveal.BlockMask(mask, block))
    mask.logical_not_()
    block[0] = 3
    assert_same(foveal.attention(*inputs, mask=prepared), expected)


def test_expanded_axes_take_no_memory(device):
    prepared = foveal.prepare_mask(random_mask(device, 2, 1, 1, 400).expand(2, 10**4, 10**6, 400))
    assert prepared._mask.untyped_storage().nbytes() == 800
    assert "shape=[2, 1, 1, 400], dtype=torch.bool" in repr(prepared)


def test_preparing_twice_changes_nothing(device):
    prepared = foveal.prepare_mask(random_mask(device, 5, 5))
    assert foveal.prepare_mask(prepared) is prepared
    assert prepared.to(device) is prepared


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_it_moves_between_devices(source, target):
    inputs = small(target, QUERIES, KEYS, heads=HEADS)
    prepared = foveal.prepare_mask(in_blocks(source, (7, 5)))
    with refusal(foveal.InvalidArgumentError, "but mask is on " + source):
        foveal.attention(*inputs, mask=prepared)
    moved = prepared.to(target)
    assert moved.device == inputs[0].device
    expected = foveal.attention(*inputs, mask=in_blocks(target, (7, 5)))
    assert_same(foveal.attention(*inputs, mask=moved), expected)


@pytest.mark.parametrize(
    ("mask", "error", "cause"),
    [
        (None, foveal.InvalidArgumentError, "mask is a NoneType"),
        (torch.ones(3, 3, dtype=torch.int32), foveal.InvalidArgumentError, "mask is int32"),
        (torch.ones(3, 3, dtype=torch.float64), foveal.UnsupportedError, "mask is float64"),
        (torch.ones(1, 1, 1, 3, 3), foveal.InvalidArgumentError, "four axes at most"),
        (torch.ones(3, 3, requires_grad=True), foveal.UnsupportedError, "needs a gradient"),
        (torch.ones(3, 3).to_sparse(), foveal.UnsupportedError, "sparse"),
        (torch.ones(3, 3, device="meta"), foveal.UnsupportedError, "meta device"),
        (foveal.BlockMask(torch.ones(3), 4), foveal.InvalidArgumentError, "block_size is 4"),
        (foveal.BlockMask(torch.ones(3), (1.5, 2)), foveal.InvalidArgumentError, "is (1.5, 2)"),
        (foveal.BlockMask(torch.ones(3), (0, 2)), foveal.InvalidArgumentError, "are 0 by 2"),
    ],
)
def test_what_is_no_mask_is_refused(mask, error, cause):
    with refusal(error, "prepare_mask: ", cause):
        foveal.prepare_mask(mask)


def test_a_causal_bias_is_refused():
    with refusal(foveal.InvalidArgumentError, "prepare_mask: mask is a CausalBias"):
        foveal.prepare_mask(causal_upper_left(3, 3))


@pytest.mark.parametrize("function", [foveal.attention, foveal.explain])
def test_a_call_that_it_does_not_fit_is_refused(device, function):
    prepared = foveal.prepare_mask(patchy(device, 150, 400))
    with refusal(foveal.InvalidArgumentError, "mask is [150, 400], which does not broadcast"):
        function(*small(device, keys=399), mask=prepared)
    with refusal(foveal.InvalidArgumentError, "bias is a PreparedMask"):
        function(*small(device), bias=prepared)
    with refusal(foveal.InvalidArgumentError, "mask_summary is", "Make it from this mask"):
        function(*small(device), mask=dataclasses.replace(prepared, _summary=prepared._summary[4:]))


@pytest.mark.parametrize(
    ("outer", "mask_outer"),
    [((), ()), ((3,), (3,)), ((2, 3), (2, 1)), ((2, 2, 3), (3,)), ((1, 2, 3), (2, 3))],
    ids=str,
)
def test_as_attn_mask(device, outer, mask_outer):
    inputs = [normal(device, *outer, n, 64, seed=i) for i, n in enumerate((150, 400, 400))]
    mask = patchy(device, *mask_outer, 150, 400)
    results = [
        foveal.scaled_dot_product_attention(*inputs, x, is_causal=True)
        for x in (foveal.prepare_mask(mask), mask)
    ]
    assert_same(*results)


def test_attn_mask_is_refused_where_it_would_be_expanded(device):
    x = normal(device, 2, 2, 3, 9, 64)
    prepared = foveal.prepare_mask(random_mask(device, 2, 3, 9, 9))
    with refusal(foveal.UnsupportedError, "attn_mask is prepared", "batch axes [2, 2]"):
        foveal.scaled_dot_product_attention(x, x, x, prepared)


def test_attn_mask_under_autocast(device):
    inputs, mask = small(device, dtype=torch.float32), patchy(device, 150, 400)
    with torch.autocast(device, torch.bfloat16):
        for x in (mask, additive(mask, torch.bfloat16)):
            out = foveal.scaled_dot_product_attention(*inputs, foveal.prepare_mask(x))
            assert_same(out, foveal.scaled_dot_product_attention(*inputs, x))
        with refusal(foveal.UnsupportedError, "prepared as torch.float32", "torch.bfloat16"):
            foveal.scaled_dot_product_attention(*inputs, foveal.prepare_mask(additive(mask)))


class Layers(torch.nn.Module):
    """`mask` may be prepared already."""

    def __init__(self, prepare=foveal.prepare_mask):
        super().__init__()
        self.prepare = prepare

    def forward(self, q, k, v, mask):
        mask = self.prepare(mask)
        hidden = foveal.attention(q, k, v, mask=mask, causal="bottom_right")
        return foveal.scaled_dot_product_attention(hidden, k, v, mask)


def unprepared(*arguments):
    return Layers(lambda mask: mask)(*arguments)


@pytest.mark.usefixtures("fresh_compiler")
class TestCompiled:
    @pytest.fixture
    def fresh_compiler(self):
        torch.compiler.reset()
        # A cached graph would hide a change in a fake kernel.
        with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
            yield

    @pytest.mark.parametrize("made", ["inside", "outside"])
    def test_one_graph_serves_every_length(self, device, made):
        graph = torch.compile(Layers(), fullgraph=True, dynamic=True)
        for queries, keys in [(150, 400), (40, 50), (333, 1000)]:
            inputs, mask = small(device, queries, keys), patchy(device, queries, keys)
            given = mask if made == "inside" else foveal.prepare_mask(mask)
            with torch._dynamo.config.patch(error_on_recompile=True):
                assert_same(graph(*inputs, given), unprepared(*inputs, mask))

    def test_inductor_keeps_a_computed_mask_expanded(self, device):
        def attend(q, k, v, padding):
            return Layers()(q, k, v, (~padding)[:, None, None].expand(-1, 2, q.shape[2], -1))

        arguments = *small(device), patchy(device, 2, 400)
        assert_same(
            torch.compile(attend, fullgraph=True, dynamic=True)(*arguments), attend(*arguments)
        )

    def test_a_graph_returns_one(self, device):
        inputs, mask = small(device, QUERIES, KEYS, heads=HEADS), in_blocks(device, (7, 5))
        prepare = torch.compile(
            foveal.prepare_mask, backend="aot_eager", fullgraph=True, dynamic=True
        )
        assert_same(
            foveal.attention(*inputs, mask=prepare(mask)), foveal.attention(*inputs, mask=mask)
        )

    @pytest.mark.parametrize("strict", [False, True])
    def test_an_exported_program_prepares_masks_of_other_lengths(self, device, strict):
        queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
        shapes = ({2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys})
        example = *small(device), patchy(device, 150, 400)
        module = exported(example, dynamic_shapes=shapes, strict=strict)
        arguments = *small(device, 77, 900), patchy(device, 77, 900)
        assert_same(module(*arguments), unprepared(*arguments))

    def test_an_exported_program_does_not_take_its_examples_strides_for_granted(self, device):
        inputs, mask = small(device), patchy(device, 150, 400)
        module = exported((*inputs, mask[:1].expand_as(mask)))
        assert_same(module(*inputs, mask), unprepared(*inputs, mask))

    @pytest.mark.parametrize("strict", [False, True])
    def test_an_exported_program_takes_one(self, device, strict):
        inputs, masks = small(device), [patchy(device, 150, 400, seed=seed) for seed in (0, 1)]
        module = exported((*inputs, foveal.prepare_mask(masks[0])), strict=strict)
        assert_same(module(*inputs, foveal.prepare_mask(masks[1])), unprepared(*inputs, masks[1]))

    @pytest.mark.parametrize("block", [(1, 1), (7, 130)], ids=str)
    @pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
    def test_opcheck(self, device, dtype, block):
        mask = patchy(device, 2, 1, 150, 400).to(dtype)
        results = torch.library.opcheck(torch.ops.foveal.prepare_mask.default, (mask, *block))
        assert set(results.values()) == {"SUCCESS"}

    def test_opcheck_of_attention(self, device):
        prepared = foveal.prepare_mask(patchy(device, 150, 400))
        options = {"mask": prepared._mask, "mask_summary": prepared._summary}
        results = torch.library.opcheck(torch.ops.foveal.attention.default, small(device), options)
        assert set(results.values()) == {"SUCCESS"}

    @pytest.mark.gpu
    def test_the_compilers_cuda_graphs_replay_on_new_masks(self):
        graph = torch.compile(Layers(), fullgraph=True, mode="reduce-overhead")
        for seed in range(4):
            arguments = *small("cuda"), patchy("cuda", 150, 400, seed=seed)
            assert_same(graph(*arguments).clone(), unprepared(*arguments))


def exported(example, **settings):
    """After being saved and loaded."""
    torch.export.save(torch.export.export(Layers(), example, **settings), file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("block", [(1, 1), (3, 200), (64, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_fake_results_have_the_true_layout(device, dtype, block):
    full = torch.ones(3, 5, 130, 257, dtype=dtype, device=device)
    views = [full, dim_first(full), full[0, 0, 0], full[0, 0, 0, 0], full[:, :, :0], full[:0]]
    views += [full.narrow(axis, 0, 1).expand_as(full) for axis in range(4)]
    for mask in views:
        fake, real = [
            foveal.prepare_mask(foveal.BlockMask(x, block))
            for x in (FakeTensorMode().from_tensor(mask), mask)
        ]
        assert (fake._mask.shape, fake._mask.stride()) == (real._mask.shape, real._mask.stride())
        assert fake._summary.shape == real._summary.shape


@pytest.mark.kernels(device="cuda")
def test_a_cuda_graph_prepares_new_values_at_each_replay(kernel, inputs):
    """A capture also fails on any synchronisation with the host."""
    mask = patchy("cuda", QUERIES, KEYS)
    kernel(*inputs, mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = kernel(*inputs, mask=foveal.prepare_mask(mask))
    for seed in (1, 2):
        mask.copy_(patchy("cuda", QUERIES, KEYS, seed=seed))
        graph.replay()
        assert_same(captured, kernel(*inputs, mask=mask))
