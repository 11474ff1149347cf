"""Offsets past 32 bits, counts past a grid's limits, and memory at a real size."""

import math

import pytest
import torch

import foveal
from support.accuracy import assert_accurate, assert_same
from support.features import random_mask
from support.gradients import assert_gradients_accurate
from support.kernels import DECODERS, KERNELS, TUNED, over
from support.memory import reset_peak_memory

pytestmark = pytest.mark.usefixtures("much_memory")


@over(KERNELS + DECODERS)
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "heads", "tokens"])
def test_strides_of_2_to_the_30(kernel, axis):
    inputs = kernel.inputs(5, 5, batch=5, heads=5)
    shape, size = inputs[0].shape, inputs[0].numel()
    strides = list(inputs[0].stride())
    # Just within what mma_decode takes: it counts the bytes between tokens in 32 bits.
    strides[axis] = 2**29 - 64 if (kernel.name, axis) == ("mma_decode", 2) else 2**30
    buffer = inputs[0].new_empty(2**32 + 4 * size)  # On a CPU, untouched pages take no memory.
    *views, out = (buffer.as_strided(shape, strides, index * size) for index in range(4))
    for view, x in zip(views, inputs, strict=True):
        view.copy_(x)
    results = kernel(*views, out=out, return_lse=True)
    assert_same(results, kernel(*inputs, return_lse=True))


def fused_projection(device, tokens, seed=0):
    """Three random [1, 56, tokens, 128] slices of one buffer, with rows 21,504 elements apart."""
    generator = torch.Generator(device).manual_seed(seed)
    buffer = torch.empty(1, tokens, 3, 56, 128, dtype=torch.bfloat16, device=device)
    for part in buffer.split(2**15, dim=1):
        part.normal_(generator=generator)
    return [x.transpose(1, 2) for x in buffer.unbind(2)]


@pytest.mark.kernels(family=TUNED)  # Without tensor cores it would take minutes.
@pytest.mark.parametrize("tokens", [100000, 200064])
def test_a_fused_projection_past_2_to_the_31_and_32_elements(kernel, tokens):
    q, k, v = fused_projection(kernel.device, tokens)
    q[:, :, -128:] = k[:, :, -128:] / 2  # The last keys weigh enough for a wrong one to show.
    out, lse = kernel(q, k, v, return_lse=True)
    for head in (slice(0, 1), slice(55, 56)):
        for rows in (slice(0, 128), slice(tokens - 256, tokens)):
            sample = (x[:, head, rows] for x in (out, lse, q))
            assert_accurate(*sample, k[:, head], v[:, head], kernel.precision)


@pytest.mark.kernels(family=TUNED, precision="exact")
@pytest.mark.parametrize("tokens", [100000, 200064])
def test_the_gradients_of_a_fused_projection_past_2_to_the_31_and_32_elements(kernel, tokens):
    q, k, v = fused_projection(kernel.device, tokens)
    _, out, grad_out = fused_projection(kernel.device, tokens, seed=1)
    gradients = dict(zip("qkv", fused_projection(kernel.device, tokens), strict=True))
    options = {"causal": True, "window": (127, 0)}
    # Of the last 512 rows only these see earlier keys, so the 512 become a problem of their own.
    grad_out[:, :, -512:-384] = 0
    _, lse = kernel(q, k, v, out=out, return_lse=True, **options)
    targets = {f"grad_{name}": x.fill_(math.nan) for name, x in gradients.items()}
    forcing = {"kernel": kernel.backward_name, **kernel.backward_forcing}
    foveal.attention_backward(grad_out, q, k, v, out, lse, **targets, **forcing, **options)
    assert all(part.isfinite().all() for x in gradients.values() for part in x.split(2**15, dim=2))
    for head in (slice(0, 1), slice(55, 56)):
        found = {name: x[:, head, -512:] for name, x in gradients.items()}
        sample = (x[:, head, -512:].contiguous() for x in (q, k, v, grad_out))
        assert_gradients_accurate(found, *sample, **options)


@pytest.mark.kernels(device="cuda")
def test_a_dense_mask_past_2_to_the_32_elements(kernel):
    tokens, rows = 65537, 256
    q, k, v = kernel.inputs(tokens, tokens, batch=1, heads=1, dim=64)
    mask = torch.ones(tokens, tokens, dtype=torch.bool, device="cuda")
    mask[-rows:] = random_mask("cuda", rows, tokens)
    out, lse = kernel(q, k, v, mask=mask, return_lse=True)
    for part in (slice(0, rows), slice(-rows, None)):
        sample = (x[:, :, part] for x in (out, lse, q))
        assert_accurate(*sample, k, v, kernel.precision, mask=mask[part])


@pytest.mark.kernels(device="cpu")
def test_the_rows_of_a_dense_mask_past_2_to_the_32_elements(kernel):
    """Only the pages of these few rows take memory."""
    q, k, v = kernel.inputs(5, 700, batch=1, heads=1, dim=64)
    mask = random_mask("cpu", 5, 700)
    spread = mask.new_empty(2**32 + 700).as_strided(mask.shape, (2**30, 1)).copy_(mask)
    assert_same(kernel(q, k, v, mask=spread), kernel.check(q, k, v, mask=mask)[0])


@pytest.mark.parametrize("shape", [(65536, 8, 4, 64), (1, 65536, 10, 16)], ids=["batch", "heads"])
def test_more_batch_items_or_heads_than_a_grid_axis_holds(kernel, shape):
    if kernel.device == "cpu":  # It has no grid: a count past 16 bits is all there is to check.
        shape = (shape[0], 1 if shape[0] > 1 else shape[1], 2, shape[3])
    generator = torch.Generator(kernel.device).manual_seed(0)
    q, k, v = (
        torch.randn(shape, dtype=torch.float16, device=kernel.device, generator=generator)
        for _ in range(3)
    )
    out, lse = kernel(q, k, v, out=torch.full_like(q, math.nan), return_lse=True)
    assert out.isfinite().all()
    heads = torch.linspace(0, shape[0] * shape[1] - 1, 512, device=q.device).long()
    sample = (x.flatten(0, 1)[None, heads] for x in (out, lse, q, k, v))
    assert_accurate(*sample, kernel.precision)


@pytest.mark.kernels(device="cuda", precision="fast")
@pytest.mark.parametrize(("in_place", "sizes_of_q"), [(False, 2.1), (True, 1.1)])
def test_peak_memory_on_a_video_model(kernel, in_place, sizes_of_q):
    q, k, v = (
        torch.randn(1, 32760, 12, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for _ in range(3)
    )
    reset_peak_memory()
    before = torch.cuda.memory_allocated()
    kernel(q, k, v, out=q if in_place else None)
    assert (torch.cuda.max_memory_allocated() - before) / q.nbytes <= sizes_of_q
