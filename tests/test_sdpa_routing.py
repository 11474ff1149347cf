"""`route_sdpa`, and the node for ComfyUI."""

import copy
import runpy
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import foveal
from foveal.integrations import route_sdpa
from support.kernels import random_inputs
from support.refusals import refusal


def operands(device="cpu", dtype=torch.float32, dim=16):
    return random_inputs(device, 9, 12, dim=dim, dtype=dtype)


def encoder():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2).eval()


def test_scopes_nest_and_end(device, calls):
    q, k, v = operands(device, torch.float16)
    expected = sdpa(q, k, v, is_causal=True, scale=0.4)
    with route_sdpa("fast"):
        with pytest.raises(KeyboardInterrupt), route_sdpa():
            raise KeyboardInterrupt
        with route_sdpa():
            found = sdpa(query=q, key=k, value=v, is_causal=True, scale=0.4)
        sdpa(q, k, v)
    sdpa(q, k, v)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3)
    assert [call.precision for call in calls] == ["exact", "fast"]


def test_odd_calls_that_pytorch_takes_still_work(calls):
    for given, scale in ((operands(dim=1032), None), (operands(), torch.tensor(0.2))):
        expected = sdpa(*given, scale=scale)
        with route_sdpa():
            torch.testing.assert_close(sdpa(*given, scale=scale), expected)
    assert len(calls) == 1


def test_other_threads_are_left_alone(calls):
    with route_sdpa("fast"), ThreadPoolExecutor(1) as pool:
        pool.submit(sdpa, *operands()).result()
        pool.submit(route_sdpa("balanced")(sdpa), *operands()).result()
        sdpa(*operands())
    assert [call.precision for call in calls] == ["balanced", "fast"]


def test_pytorch_keeps_what_foveal_does_not_suit(device, calls):
    unsuited = [operands(device, torch.float64), operands("meta")]
    if device == "cuda":
        unsuited += [operands(device), operands(device, torch.float16, 512)]
    with route_sdpa():
        for q, k, v in unsuited:
            assert sdpa(q, k, v).dtype == q.dtype
    assert not calls


@torch.no_grad()
def test_pytorchs_own_layers_follow_a_plan(calls):
    model, x = encoder(), torch.randn(2, 5, 16)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    plan = foveal.PrecisionPlan({"Layers.1": "exact"}, "balanced")
    with route_sdpa(plan, model):
        found = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(found[~padding], expected[~padding], rtol=0, atol=0.03)
    assert [call.precision for call in calls] == ["balanced", "exact"]
    with route_sdpa(foveal.PrecisionPlan({"layers": "exact"}, "fast"), model):
        model(x)  # The list of layers is never called itself.
    assert [call.precision for call in calls[2:]] == ["exact", "exact"]
    with refusal(foveal.InvalidArgumentError, "Pass their model"), route_sdpa(plan):
        pass


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_checkpoint_drops_the_same_weights_twice(reentrant, backward_inside):
    """The output is linear in v, so its sum is v times its gradient."""
    q, k, v = operands()
    with route_sdpa():
        total = checkpoint(sdpa, q, k, v.requires_grad_(), None, 0.5, use_reentrant=reentrant).sum()
        if backward_inside:
            total.backward()
    if not backward_inside:
        total.backward()
    torch.testing.assert_close((v * v.grad).sum(), total)


def test_compiled(calls):
    compiled = torch.compile(lambda *x: sdpa(*x) + 1, fullgraph=True, backend="eager")
    with route_sdpa("balanced"):
        compiled(*operands())
    compiled(*operands())
    assert [call.precision for call in calls] == ["balanced"]


class Patcher(types.SimpleNamespace):
    """The part of ComfyUI's ModelPatcher that a node meets."""

    def clone(self):
        return Patcher(model=self.model, model_options=copy.deepcopy(self.model_options))

    def get_model_object(self, name):
        return {"diffusion_model": self.model}[name]

    def override(self):
        return self.model_options["transformer_options"]["optimized_attention_override"]


@pytest.fixture
def node(command, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    for folder in (tmp_path, tmp_path / "custom_nodes"):
        command("comfyui", folder)
    (file,) = (tmp_path / "custom_nodes").iterdir()
    (kind,) = runpy.run_path(file)["NODE_CLASS_MAPPINGS"].values()
    return getattr(kind(), kind.FUNCTION)


def unreached(*arguments, **keywords):
    raise AssertionError


@pytest.mark.parametrize("mask_shape", [(9, 12), (2, 9, 12), (2, 1, 1, 12)], ids=str)
@pytest.mark.parametrize("split", [False, True])
def test_the_node_takes_comfyuis_layouts(node, mask_shape, split):
    (q, k, v), mask = operands(), torch.randn(mask_shape)
    mask[..., 7:] = -torch.finfo().max
    expected = sdpa(q, k, v, mask[:, None] if mask.ndim == 3 else mask)
    model = Patcher(model=None, model_options={})
    attend = node(model, "exact")[0].override()
    given = [x if split else x.transpose(1, 2).flatten(2) for x in (q, k, v)]
    if not split:  # As SD3 gives it.
        given[2] = v.transpose(1, 2)
    options = {"skip_reshape": split, "transformer_options": {}, "unheard_of": 1}
    apart = attend(unreached, *given, 2, mask, skip_output_reshape=True, **options)
    torch.testing.assert_close(apart, expected)
    joined = attend(unreached, *given, heads=2, mask=mask, **options)
    torch.testing.assert_close(joined, expected.transpose(1, 2).flatten(2))
    assert not model.model_options


def test_the_node_keeps_an_earlier_override_and_falls_back(node, calls):
    def earlier(original, *arguments, **keywords):
        return -original(*arguments, **keywords)

    options = {"transformer_options": {"optimized_attention_override": earlier}}
    (model,) = node(Patcher(model=None, model_options=options), "balanced")
    attend, layout = node(model, "fast")[0].override(), {"skip_reshape": True}
    assert attend(lambda *_, **__: 7, *operands(dtype=torch.float64), 2, **layout) == -7
    for more in ({}, {"low_precision_attention": False}, {"attn_precision": torch.float32}):
        found = attend(unreached, *operands(), 2, skip_output_reshape=True, **layout, **more)
    torch.testing.assert_close(found, -sdpa(*operands()))
    assert [call.precision for call in calls] == ["fast", "exact", "exact"]


def test_the_node_follows_a_plan(node, tmp_path, calls):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return patched.override()(unreached, x, x, x, 2)

    model = Patcher(model=torch.nn.Sequential(Layer(), Layer()), model_options={})
    foveal.PrecisionPlan({"1": "balanced"}).save(tmp_path / "plan.json")
    (patched,) = node(model, "fast", f'"{tmp_path / "plan.json"}"')
    model.model(torch.randn(1, 5, 16))
    assert [call.precision for call in calls] == ["exact", "balanced"]


def test_the_installer_overwrites_nothing_of_the_users(command, tmp_path):
    assert "no custom_nodes" in command("comfyui", tmp_path, status=1)
    file = tmp_path / "ComfyUI" / "custom_nodes" / "foveal_node.py"
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    assert "not foveal's" in command("comfyui", tmp_path, status=1)
    assert file.read_text() == "mine"
