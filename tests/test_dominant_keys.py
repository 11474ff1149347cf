"""Rows that one key dominates, as attention sinks do in language models."""

import pytest
import torch


@pytest.mark.parametrize("position", [0, 2500])
@pytest.mark.parametrize("size", [0, 0.1])
@pytest.mark.parametrize("lead", [14, 17], ids=["74%", "96%"])
def test_a_small_dominant_value_is_not_lost_beside_a_large_mean(kernel, lead, size, position):
    q, k, v = kernel.inputs(64, 4096, batch=1)
    small = size * v[:, :, position]
    v += v[:, :, -1:].clone()
    v[:, :, position] = small
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, position] = 0
    k[:, :, position, 0] = lead
    kernel.check(q, k, v)


def test_many_small_values_beside_a_large_mean(kernel):
    q, k, v = kernel.inputs(200, 3000, batch=1)
    v += 3
    v[:, :, ::3] /= 64
    kernel.check(q, k, v, causal="bottom_right")


def test_middling_keys_do_not_hide_the_tail_behind_a_sink(kernel):
    """Key 0 scores 10 and every 128th key 5. The rest score about 0, and hold 35% of the row."""
    q, k, v = kernel.inputs(64, 32768, batch=1, heads=1)
    q, k, v = q / 16, k / 4, torch.ones_like(v)
    q[..., 0], k[..., 0] = 1, 0
    k[:, :, ::128, 0], k[:, :, 0, 0], v[:, :, ::128] = 5, 10, 0
    kernel.check(q, k, v, scale=1.0)


@pytest.mark.kernels(precision="exact")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_weight_of_a_late_dominant_key_is_not_rounded(kernel, dtype):
    """Key 300 leads key 0 by 3 to 5, so only key 0's share, under 5%, may carry a rounding."""
    q, k, v = (torch.zeros_like(x) for x in kernel.inputs(200, 400, batch=1, dtype=dtype))
    q[..., 0], q[..., 1] = 1, torch.linspace(3, 5, 200)
    k[:, :, [0, 300], 0], k[:, :, 300, 1] = 30, 1
    out = kernel(q, k, v + 1, scale=1.0, out_dtype=torch.float32)
    assert (out - 1).abs().max() < 0.05 * torch.finfo(dtype).eps / 2 + 1e-5
