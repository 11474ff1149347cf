"""diffusers' models with small random weights, against their own attention."""

import copy
from unittest import mock

import pytest
import torch

import foveal
from foveal import InvalidArgumentError, UnsupportedError
from support.refusals import refusal

diffusers = pytest.importorskip("diffusers")
enable, disable = foveal.integrations.diffusers.enable, foveal.integrations.diffusers.disable

HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "ffn_dim": 8, "num_layers": 2}
    return diffusers.WanTransformer3DModel(**HEADS, **sizes), {
        "hidden_states": torch.randn(2, 4, 2, 8, 8),
        "timestep": torch.tensor([3, 500]),
        "encoder_hidden_states": torch.randn(2, 8, 8),
    }


def flux():
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    layers = {"num_layers": 1, "num_single_layers": 1}
    return diffusers.FluxTransformer2DModel(in_channels=4, **HEADS, **sizes, **layers), {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 8, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(8, 3),
    }


def qwen_image():
    sizes = {"in_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    return diffusers.QwenImageTransformer2DModel(num_layers=2, **HEADS, **sizes), {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 8, 8),
        "encoder_hidden_states_mask": torch.arange(8) < torch.tensor([[8], [3]]),
        "timestep": torch.rand(2),
        "img_shapes": [(1, 4, 4)] * 2,
    }


def sdxl():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=8,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=20,
    )
    return model, {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": 9,
        "encoder_hidden_states": torch.randn(2, 8, 8),
        "encoder_attention_mask": torch.arange(8) < torch.tensor([[8], [3]]),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 8), "time_ids": torch.rand(2, 6)},
    }


LAYERS = {wan: 4, flux: 2, qwen_image: 2, sdxl: 8}
every_model = pytest.mark.parametrize("make", LAYERS, ids=lambda make: make.__name__)


def built(make, device="cpu"):
    torch.manual_seed(0)
    model, inputs = make()
    for name, weight in model.named_parameters():  # So that attention counts in the result.
        weight.data *= 4 if "to_v" in name else 1
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    return model.to(device), lambda model=model: model(**inputs, return_dict=False)[0]


@every_model
def test_one_call_switches_and_one_restores(make, calls):
    model, run = built(make)
    expected, attributes = run(), [set(vars(x)) for x in model.modules()]
    enable(model, "fast")
    enable(model)
    torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-5)
    assert [call.precision for call in calls] == ["exact"] * LAYERS[make]

    twin = copy.deepcopy(model)
    for switched in (model, twin):
        disable(switched)
        assert torch.equal(run(switched), expected)
        assert [set(vars(x)) for x in switched.modules()] == attributes
    assert len(calls) == LAYERS[make]


@every_model
def test_in_16_bits(device, make, calls):
    model, run = built(make, device)
    with torch.autocast(device, torch.bfloat16):
        expected = run().float()
        enable(model, "fast")
        assert (run() - expected).norm() < 0.03 * expected.norm()
    assert [call.precision for call in calls] == ["fast"] * LAYERS[make]


@pytest.mark.parametrize("make", [wan, sdxl], ids=["inside the registry", "outside"])
class TestEitherKindOfLayer:
    def test_a_plan(self, make, calls):
        model, run = built(make)
        model.set_attn_processor(next(iter(model.attn_processors.values())))  # One for all layers.
        names = [name.removesuffix(".processor") for name in model.attn_processors]
        enable(model, foveal.PrecisionPlan({names[1]: "fast"}, "balanced"))
        run()
        assert [x.precision for x in calls[:3]] == ["balanced", "fast", "balanced"]
        disable(model)
        run()
        assert len(calls) == LAYERS[make]
        assert len(set(map(id, model.attn_processors.values()))) == 1

    def test_training_with_checkpoints(self, make, calls):
        model, run = built(make)
        model.enable_gradient_checkpointing()
        weights = [x for name, x in model.named_parameters() if "to_q" in name]
        expected = torch.autograd.grad(run().square().sum(), weights)
        enable(model)
        found = torch.autograd.grad(run().square().sum(), weights)
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
        assert len(calls) == 3 * LAYERS[make]

    @torch.no_grad()
    def test_compiled_without_a_break(self, make, calls):
        model, run = built(make)
        expected = run()
        enable(model)
        name = next(iter(model.attn_processors)).rpartition(".attn1")[0]
        model.get_submodule(name).compile(fullgraph=True, backend="eager")
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-5)
        assert len(calls) == LAYERS[make]


def test_a_layer_with_no_processor(calls):
    vae = diffusers.AutoencoderKLWan(base_dim=8, z_dim=16, dim_mult=[1, 1], temperal_downsample=[0])
    latents = torch.randn(1, 16, 1, 4, 4)
    expected = vae.decode(latents).sample
    enable(vae)
    torch.testing.assert_close(vae.decode(latents).sample, expected)
    assert len(calls) == 1


def small_pipeline():
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(8, block_out_channels=(32,), layers_per_block=1, **blocks)
    return diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())


def test_a_pipeline_takes_the_plan_of_its_audit(command, tmp_path, calls):
    pipeline = small_pipeline()
    pipeline.save_pretrained(tmp_path / "model")
    options = ("--steps", 2, "--dtype", "float32", "--device", "cpu", "--plan", tmp_path / "plan")
    command("audit", tmp_path / "model", *options)
    layers = foveal.PrecisionPlan.load(tmp_path / "plan").layers
    assert list(layers) == ["unet.down_blocks.0.attentions.0", "unet.mid_block.attentions.0"]
    calls.clear()
    enable(pipeline, tmp_path / "plan")
    pipeline(num_inference_steps=1)
    assert [call.precision for call in calls] == list(layers.values())


def test_the_back_end_by_name_and_its_mask_of_keys(calls):
    foveal.integrations.diffusers.register()
    dispatch = diffusers.models.attention_dispatch.dispatch_attention_fn
    operands, mask = torch.randn(3, 5, 5, 2, 8), torch.rand(5, 5).fill_diagonal_(1) > 0.5
    torch.testing.assert_close(
        dispatch(*operands, mask, scale=0.7, backend="foveal"), dispatch(*operands, mask, scale=0.7)
    )
    model, run = built(flux)
    model.set_attention_backend("foveal_balanced")
    run()
    model.set_attention_backend("native")
    assert [call.precision for call in calls] == ["exact", "balanced", "balanced"]


def test_a_refused_call_changes_nothing(calls):
    model, run = built(wan)
    enable(model, "fast")
    with refusal(InvalidArgumentError, '"blocks.7.attn1"'):
        enable(model, foveal.PrecisionPlan({"blocks.7.attn1": "fast"}))
    with refusal(InvalidArgumentError, "'quick'"):
        enable(model, "quick")
    with refusal(UnsupportedError, "route_sdpa"):
        enable(torch.nn.Linear(1, 1))
    run()
    assert {call.precision for call in calls} == {"fast"}


def in_parallel(make, ring, ulysses):
    model, run = built(make)
    expected = run().detach()
    enable(model)
    config = diffusers.ContextParallelConfig(ring_degree=ring, ulysses_degree=ulysses)
    attention = mock.Mock(wraps=foveal.distributed.attention)
    # diffusers asks which accelerator is whose.
    with (
        mock.patch("torch.accelerator.device_count", return_value=1),
        mock.patch("torch._C._get_accelerator", return_value=torch.device("cpu")),
    ):
        model.enable_parallelism(config=config)
    with mock.patch("foveal.distributed.attention", attention):
        torch.testing.assert_close(run(), expected, rtol=1e-4, atol=1e-5)
    return attention.call_count


@pytest.mark.parametrize("ranks", ["four"], indirect=True)
@pytest.mark.parametrize("make", [wan, flux, qwen_image], ids=lambda make: make.__name__)
@pytest.mark.parametrize(("ring", "ulysses"), [(4, 1), (2, 2)])
def test_diffusers_own_context_parallelism(ranks, make, ring, ulysses):
    assert ranks.run(in_parallel, make, ring, ulysses) == [2] * 4
