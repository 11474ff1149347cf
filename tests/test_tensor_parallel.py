"""Products that overlap with their transfers. The functions that are no tests run on every rank."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

import foveal
from foveal import InvalidArgumentError
from foveal.compat import transformer_engine as te
from support.features import normal
from support.fp8 import E4M3, saturated
from support.fp8_attention import relative_error
from support.refusals import refusal

ALGORITHM = te.UbufOverlapAlgo


def algorithms(device, in_fp8):
    """With four ranks, two pairs work apart. Each rank's B has a scale of its own."""
    rank, size = dist.get_rank(), min(2, dist.get_world_size())
    team, place = range(rank // size * size, (rank // size + 1) * size), rank % size
    rows = 6 * size

    def factor(owner, *shape):
        """As stored, its descale, and its numbers."""
        x, descale = (
            normal(device, *shape, seed=owner),
            torch.tensor([1 / (9 + owner)], device=device),
        )
        stored = saturated(x / descale, E4M3) if in_fp8 else x.bfloat16()
        numbers = stored.double() * (descale if in_fp8 else 1)
        return stored.view(torch.uint8) if in_fp8 else stored, descale, numbers

    def gemm(B, descale, **options):
        if not in_fp8:
            return te.gemm(A, B, torch.bfloat16, A, bias=bias, use_bias=True, **options)[0]
        kind = te.DType.kFloat8E4M3
        factors = (A, A_descale, 0, kind, B, descale, 0, kind)
        return te.fp8_gemm(*factors, torch.bfloat16, A, bias=bias, use_bias=True, **options)

    def check(actual, expected):
        assert relative_error(actual, expected) < 6e-3

    A, A_descale, weight = factor(99, 72, 32)
    bias = normal(device, 72, dtype=torch.bfloat16, seed=7)
    share, descale, _ = factor(rank, 6, 32)
    gathered = torch.cat([factor(x, 6, 32)[2] for x in team])
    B, B_descale, numbers = factor(rank, rows, 32)
    products = [factor(x, rows, 32)[2] @ weight.T + bias for x in team]
    own_sum = sum(products).chunk(size)[place]

    ring, copied = te.UbufP2PCommOverlap(B, rank, size), torch.empty_like(share)
    ring.copy_input_to_ubuf(share, True)
    split = {"ub_algo": ALGORITHM.SPLIT_PIPELINED_AG, "ub": ring, "extra_output_tensor": copied}
    for given in (ring.get_ubuf_output(1), share):
        check(gemm(given, descale, **split), gathered @ weight.T + bias)
    assert torch.equal(copied, share)

    buffer = te.UbufCommOverlap(B, rank, size)
    buffer.copy_input_to_ubuf(share, 1)
    check(gemm(B, B_descale, ub_algo=ALGORITHM.BULK_OVERLAP_AG, ub=buffer), products[place])
    for found in (buffer, ring):
        assert torch.equal(found.get_ubuf_output(1), torch.cat([factor(x, 6, 32)[0] for x in team]))

    buffer = te.UbufCommOverlap(products[0].bfloat16(), rank, size, num_splits=3)
    buffer.copy_input_to_ubuf(products[place].bfloat16(), 0)
    check(
        gemm(B, B_descale, ub_algo=ALGORITHM.BULK_OVERLAP_RS, ub=buffer), numbers @ weight.T + bias
    )
    check(buffer.get_ubuf_output(0), own_sum)

    result = torch.empty_like(own_sum, dtype=torch.bfloat16)
    split = {"ub_algo": ALGORITHM.SPLIT_PIPELINED_RS, "ub": buffer}
    gemm(B, B_descale, out=buffer.get_ubuf_output(1), extra_output_tensor=result, **split)
    check(result, own_sum)
    for options, phrase in [
        (split, "needs a wide extra_output_tensor"),
        (split | {"gelu": True}, "GELU"),
        (split | {"ub": ring}, "needs a UbufCommOverlap"),
        ({"ub": buffer}, "need a ub_algo"),
    ]:
        with refusal(AssertionError, phrase):
            gemm(B, B_descale, **options)


@pytest.mark.parametrize("in_fp8", [False, True])
def test_the_four_algorithms(ranks, in_fp8):
    ranks.run(algorithms, ranks.device, in_fp8)


def reduced_amaxes(device):
    scales = []
    for reduces in (True, False):
        meta = te.FP8TensorMeta(1, 2, device)
        meta.amax_history[0] = 448 / 2 ** dist.get_rank()
        recipe = te.DelayedScaling(reduce_amax=reduces)
        state = {"recipe": recipe, "scaling_fwd": meta, "fp8_group": dist.group.WORLD}
        te.amax_and_scale_update(state, True)
        scales.append(meta.scale.item())
    return scales


def test_amaxes_are_reduced(ranks):
    assert ranks.run(reduced_amaxes, ranks.device) == [[1, 2**rank] for rank in range(ranks.size)]


def an_mlp(device, shares_tokens, scaling):
    """With the same scales, FP8 codes are those of one process, and only sums are reordered."""
    rank, size = dist.get_rank(), dist.get_world_size()
    models = []
    for splits in ((None, None), ("column", "row")):
        torch.manual_seed(0)
        first, second = (
            foveal.nn.Linear(
                *shape, parallel=split, sequence_parallel=bool(split and shares_tokens)
            )
            for shape, split in zip(((24, 64), (64, 40)), splits, strict=True)
        )
        models.append(torch.nn.Sequential(first, torch.nn.Tanh(), second).to(device))
    whole, split = models[0], copy.deepcopy(models[1])

    def own(x):
        return x.chunk(size)[rank] if shares_tokens else x

    recipe = scaling and foveal.nn.Recipe(scaling=scaling)
    for step in range(3):
        # Later tokens are larger, so the ranks' own amaxes differ.
        x = (
            normal(device, 8, 3, 24, seed=step)
            * torch.arange(1, 9, device=device).view(8, 1, 1)
            / 8
        )
        results, grad_y = [], normal(device, 8, 3, 40, seed=9 + step) * x[..., :1]
        for model, given, gradient in ((whole, x, grad_y), (split, own(x), own(grad_y))):
            with foveal.nn.fp8_autocast(recipe=recipe) if recipe else contextlib.nullcontext():
                y = model(given := given.clone().requires_grad_())
            results.append([y, *torch.autograd.grad(y, [given, *model.parameters()], gradient)])
        y, grad_x, *of_parameters = results[0]
        parts = [x.chunk(size, dim)[rank] for x, dim in zip(of_parameters, (0, 0, 1), strict=False)]
        for actual, expected in zip(
            results[1], [own(y), own(grad_x), *parts, of_parameters[3]], strict=True
        ):
            assert actual.shape == expected.shape
            assert relative_error(actual, expected.double()) < (0.015 if recipe else 1e-5)
    for name, scales in whole.state_dict().items():
        if name.endswith("_scale"):
            assert torch.equal(split.state_dict()[name], scales)


@pytest.mark.parametrize("shares_tokens", [False, True])
@pytest.mark.parametrize("scaling", [None, "delayed", "current"])
def test_parallel_layers_match_one_process(ranks, shares_tokens, scaling):
    ranks.run(an_mlp, ranks.device, shares_tokens, scaling)


def loading_and_refusals():
    torch.manual_seed(0)
    whole, x = torch.nn.Linear(8, 4), torch.randn(3, 8)
    layer = foveal.nn.Linear(8, 4, parallel="row")
    layer.load_state_dict(whole.state_dict())
    layer.load_state_dict(layer.state_dict())
    own = x.chunk(2, 1)[dist.get_rank()]
    with refusal(InvalidArgumentError, "disagree on the input", "[3, 4", "[2, 4"):
        layer(own[dist.get_rank() :])
    with refusal(InvalidArgumentError, "input is [3, 8]"):
        layer(x if dist.get_rank() else own)
    with refusal(InvalidArgumentError, "share evenly"):
        foveal.nn.Linear(8, 4, parallel="row", sequence_parallel=True)(own)
    with refusal(InvalidArgumentError, "cannot share 5 features"):
        foveal.nn.Linear(8, 5, parallel="column")
    with refusal(InvalidArgumentError, "disagree on the shape"):
        te.UbufCommOverlap(torch.empty(4, 3 + dist.get_rank()), dist.get_rank(), 2)
    with pytest.raises((AttributeError, InvalidArgumentError), match="NoneType"):
        te.UbufCommOverlap(x[:2] if dist.get_rank() else None, dist.get_rank(), 2)
    torch.testing.assert_close(layer(own), whole(x))
    with torch.autocast("cpu"):
        layer(own).sum().backward()
    torch.testing.assert_close(layer.weight.grad, own.sum(0).expand(4, 4), rtol=0, atol=0.03)


@pytest.mark.parametrize("ranks", ["two"], indirect=True)
def test_loading_and_refusals(ranks):
    ranks.run(loading_and_refusals)


def checkpoints(folder, parallel):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    torch.manual_seed(0)
    saved, loaded = (foveal.nn.Linear(8, 4, parallel=parallel) for _ in range(2))
    checkpoint.save(saved.state_dict(), checkpoint_id=folder)
    checkpoint.load(state := state_dict.get_model_state_dict(loaded), checkpoint_id=folder)
    loaded.load_state_dict(state)
    torch.testing.assert_close([*loaded.parameters()], [*saved.parameters()], rtol=0, atol=0)

    states = [None, None]
    dist.all_gather_object(states, state)
    with refusal(RuntimeError, f"weight_share_{1 - dist.get_rank()}_of_2"):
        loaded.load_state_dict(states[1 - dist.get_rank()])

    fresh = foveal.nn.Linear(8, 4, device="meta", parallel=parallel).to_empty(device="cpu")
    torch.manual_seed(0)
    fresh.reset_parameters()
    torch.testing.assert_close([*fresh.parameters()], [*saved.parameters()], rtol=0, atol=0)

    x = torch.ones(3, saved.weight.shape[1])
    with foveal.nn.fp8_autocast():
        saved(x)
        with refusal(InvalidArgumentError, "which scales have started"):
            (saved if dist.get_rank() else fresh)(x)
    return sorted(key for key in state if not key.startswith("fp8_"))


@pytest.mark.parametrize("ranks", ["two"], indirect=True)
@pytest.mark.parametrize(("parallel", "bias"), [("column", "bias_share_1_of_2"), ("row", "bias")])
def test_each_rank_stores_and_resets_its_own_share(ranks, tmp_path, parallel, bias):
    assert ranks.run(checkpoints, tmp_path, parallel)[1] == [bias, "weight_share_1_of_2"]
