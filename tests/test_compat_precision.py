"""`foveal.compat.precision`."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.compat import precision
from foveal.compat.flash_attn import flash_attn_func
from foveal.compat.flash_attn.flash_attn_interface import _flash_attn_forward
from foveal.compat.xformers.ops import (
    memory_efficient_attention,
    memory_efficient_attention_forward_requires_grad,
)
from support.accuracy import assert_same
from support.compat import halves, leaves
from support.refusals import refusal

both_modules = pytest.mark.parametrize("attend", [flash_attn_func, memory_efficient_attention])


@pytest.fixture
def inputs(device):
    """Long enough that the planner quantises."""
    shape = (1, 8192, 12) if device == "cuda" else (1, 512, 1)
    tensors = halves(device, shape, shape, shape, dim=128)
    by_head = [x.transpose(1, 2) for x in tensors]
    if foveal.explain(*by_head, precision="balanced").precision == "exact":
        pytest.skip("needs a CPU with 8-bit vector instructions")
    return tensors


def native(inputs, name):
    by_head = [x.transpose(1, 2) for x in inputs]
    return foveal.attention(*by_head, precision=name, deterministic=True).transpose(1, 2)


@both_modules
def test_scopes_nest_end_and_stay_in_their_thread(attend, inputs):
    exact, fast = native(inputs, "exact"), native(inputs, "fast")
    assert not torch.equal(exact, fast)
    with precision("fast"), ThreadPoolExecutor(1) as pool:
        with precision("exact"):
            assert_same(attend(*inputs), exact)
        with pytest.raises(foveal.FovealError), precision("balanced"):
            attend(*inputs[:2], None)
        assert_same(attend(*inputs), fast)
        assert_same(pool.submit(attend, *inputs).result(), exact)
    assert_same(attend(*inputs), exact)


@both_modules
def test_a_compiled_call_follows_the_scope(attend, inputs):
    compiled = torch.compile(lambda *x: attend(*x), fullgraph=True, backend="eager")
    for name in ("fast", "balanced"):
        assert_same(precision(name)(compiled)(*inputs), native(inputs, name))
        assert_same(compiled(*inputs), native(inputs, "exact"))


@pytest.mark.parametrize("repeatable", [False, True])
def test_training_takes_the_scope_unless_the_call_may_be_repeated(inputs, repeatable):
    grad = leaves(inputs)[0].detach()
    expected = native(inputs, "exact" if repeatable else "balanced")
    attend = functools.partial(flash_attn_func, deterministic=True)
    with precision("balanced"):
        out = checkpoint(attend, *inputs, use_reentrant=False) if repeatable else attend(*inputs)
    assert_same(*[[x, *torch.autograd.grad(x, inputs, grad)] for x in (out, expected)])


def test_a_forward_call_for_an_explicit_backward_one_is_exact(inputs):
    with precision("fast"):
        outs = (
            _flash_attn_forward(*inputs, 0.0, None, False, -1, -1, 0.0, None, False)[0],
            memory_efficient_attention_forward_requires_grad(*inputs)[0],
        )
    assert_same(outs, [native(inputs, "exact")] * 2)


def test_an_unknown_precision_is_refused():
    with refusal(foveal.InvalidArgumentError, "'int8'", '"balanced"'), precision("int8"):
        pass
