"""Several processes against one. The functions that are no tests run on every rank."""

import contextlib
import datetime
import functools
import math
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import foveal
from foveal import BackendError, InvalidArgumentError, UnsupportedError, _yardstick, distributed
from foveal._kernel_choice import forced_kernel
from foveal.distributed._tokens import spans_of
from support.kernels import random_inputs
from support.ranks import Ranks
from support.refusals import refusal


def over(*setups):
    return pytest.mark.parametrize("ranks", setups, indirect=True)


def share(x, lengths, sharding, dim=2):
    spans = [s for s in spans_of(lengths, sharding) if s.rank == dist.get_rank()]
    return torch.cat([x.narrow(dim, 0, 0), *(x.narrow(dim, s.start, s.length) for s in spans)], dim)


def degrees():
    return [n for n in (1, 2, 4) if dist.get_world_size() % n == 0]


CASES = {
    "plain": ({"keys": 150}, {"scale": 0.2}),
    "causal": ({}, {"causal": True}),
    "causal, balanced": ({"heads": 8, "kv_heads": 4}, {"causal": True, "sharding": "balanced"}),
    "one K/V head": ({"kv_heads": 1}, {"causal": "bottom_right", "softcap": 2.0}),
    "uneven heads": ({"heads": 5, "value_dim": 16}, {"window": (40, 9), "sharding": "balanced"}),
    "more keys": ({"keys": 150}, {"causal": "bottom_right", "sharding": "balanced"}),
    "fewer keys": ({"keys": 30}, {"causal": "bottom_right", "window": (7, None)}),
    "padded": ({}, {"causal": True, "sharding": "balanced", "key_mask": True}),
}


def both_passes(device, case):
    """The shares are uneven, and with four ranks one is empty."""
    shape, options = CASES[case]
    shape, options = {"keys": 101, "heads": 4, "dim": 32} | shape, options.copy()
    dtype, error = (torch.float32, 1e-5) if device == "cpu" else (torch.float16, 2e-3)
    whole = random_inputs(device, 101, **shape, dtype=dtype)
    cuts = {1: [], 2: [0.4], 4: [0.4, 0.4, 0.65]}[dist.get_world_size()]
    queries, keys = (
        torch.tensor([0, *cuts, 1]).mul(x.shape[2]).int().diff().tolist() for x in whole[:2]
    )
    sharding, single = options.get("sharding", "consecutive"), options.copy()
    single.pop("sharding", None)
    if single.pop("key_mask", False):
        mask = torch.arange(101, device=device) >= torch.tensor([[0], [45]], device=device)
        whole[1:] = [x.masked_fill(~mask[:, None, :, None], math.nan) for x in whole[1:]]
        single["mask"], own = mask[:, None, None], share(mask, keys, sharding, 1)
        options["key_mask"] = None if own.all() else own
    out = foveal.attention(*(x.requires_grad_() for x in whole), **single)
    grad_out = out.detach().roll(1, 2).sign()
    expected = [out, *torch.autograd.grad(out, whole, grad_out)]
    for ulysses in degrees():
        own = [
            share(x.detach(), n, sharding).requires_grad_()
            for x, n in zip(whole, (queries, keys, keys), strict=True)
        ]
        out = distributed.attention(*own, ulysses=ulysses, **options)
        found = [out, *torch.autograd.grad(out, own, share(grad_out, queries, sharding))]
        for x, y, lengths in zip(found, expected, (queries, queries, keys, keys), strict=True):
            tolerance = error * y.abs().max().item()
            torch.testing.assert_close(x, share(y, lengths, sharding), rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_match_one_process(ranks, case):
    ranks.run(both_passes, ranks.device, case)


@contextlib.contextmanager
def counting():
    """Yields a list of the sizes of all that this rank sends."""
    sizes, exchange, gather = [], dist.batch_isend_irecv, dist.all_gather

    def counted_exchange(operations):
        sizes.extend(x.tensor.nbytes for x in operations if x.op is dist.isend)
        return exchange(operations)

    def counted_gather(parts, own, group):
        sizes.append(own.nbytes * (len(parts) - 1))
        return gather(parts, own, group)

    with mock.patch.multiple(dist, batch_isend_irecv=counted_exchange, all_gather=counted_gather):
        yield sizes


def in_8_bits(device, kind):
    """{(ulysses, precision): (error, that of one process, bytes sent)}"""
    whole = [x.to(device) for x in _yardstick.inputs(kind.split()[0], 4, 1024, 1024)]
    mask = torch.ones(1, 1024, dtype=torch.bool, device=device)
    if kind.endswith("drifting"):  # No two shares have the same mean.
        whole[1] += torch.linspace(-2, 2, 1024, device=device)[:, None] * whole[1][:, :, :1]
    if kind.endswith("padded"):
        mask[:, 300:800] = False
        whole[1:] = [x.masked_fill(~mask[..., None], math.nan) for x in whole[1:]]
    own, results = [distributed.shard(x) for x in whole], {}
    expected = _yardstick.reference(own[0], *(x[:, :, mask[0]] for x in whole[1:]))[0]
    key_mask = None if mask.all() else distributed.shard(mask, 1)
    for precision in ("exact", "balanced", "fast"):
        options = {
            "precision": precision,
            "kernel": forced_kernel(*whole, {"precision": precision}),
        }
        single = foveal.attention(own[0], *whole[1:], mask=mask, **options)
        for ulysses in degrees():
            with counting() as sizes:
                out = distributed.attention(*own, ulysses=ulysses, key_mask=key_mask, **options)
            errors = [_yardstick.error_percent(x, expected) for x in (out, single)]
            results[ulysses, precision] = (*errors, sum(sizes))
    return results


@pytest.mark.parametrize(
    "kind", ["normal", "outlier", "offset", "normal drifting", "normal padded"]
)
def test_8_bit_operands_travel_with_little_loss(ranks, kind):
    """The ring's are rounded once, as in one process. Ulysses rounds its own twice, which adds
    about 0.6% for each operand in quadrature, and more where keys drift from their mean. With
    outliers, exact attention on what `fast` sends errs by 2.1%, as the mean over 16 draws."""
    for results in ranks.run(in_8_bits, ranks.device, kind):
        for (ulysses, precision), (error, single, _) in results.items():
            on_the_way = 1.5 if ulysses > 1 and precision != "exact" else 0
            if on_the_way and (kind, precision) == ("outlier", "fast"):
                on_the_way = 2.1
            assert error < math.hypot(1.2 * single, on_the_way)


def with_garbage_in_padding(device, garbage):
    """In the queries too, and in tensors that no tuned GPU kernel can read as they are."""
    whole = random_inputs(device, 256, 256, batch=1, heads=4)
    is_token = torch.arange(256, device=device) < 201
    expected = _yardstick.reference(*(x[:, :, is_token] for x in whole))[0]
    options = {"precision": "balanced", "key_mask": distributed.shard(is_token[None], 1)}
    spoilt = [x.where(is_token[:, None], x * garbage).mT.contiguous().mT for x in whole]
    for ulysses in degrees():
        out = distributed.attention(*map(distributed.shard, spoilt), ulysses=ulysses, **options)
        assert _yardstick.error_percent(distributed.gather(out)[:, :, is_token], expected) < 1.4


@pytest.mark.parametrize("garbage", [math.nan, 1000])
def test_padding_spoils_no_token(ranks, garbage):
    ranks.run(with_garbage_in_padding, ranks.device, garbage)


def with_extreme_float16_keys(device):
    """Centred, the first keys lie beyond float16."""
    q, k, v = torch.zeros(3, 1, 4, 1024, 64, dtype=torch.float16, device=device)
    q[..., 0], k[..., 0] = -4e-4, 60000
    k[:, :, :8, 0], v[:, :, :8] = -60000, 1
    own = map(distributed.shard, (q, k, v))
    out = distributed.attention(*own, ulysses=dist.get_world_size(), precision="balanced")
    return _yardstick.error_percent(distributed.gather(out), _yardstick.reference(q, k, v)[0])


def test_float16_keys_may_span_the_whole_range(ranks):
    assert max(ranks.run(with_extreme_float16_keys, ranks.device)) < 1.4


def on_results_of_collectives():
    wrapped = all_reduce(torch.stack(random_inputs("cpu", 96, 96)), "sum", dist.group.WORLD)
    sliced, plain = wrapped[:, :, :, 32:].unbind(), wrapped.clone()[:, :, :, 32:].unbind()
    for ulysses in degrees():
        options = {"ulysses": ulysses, "precision": "fast"}
        out = distributed.attention(*sliced, **options)
        assert torch.equal(out, distributed.attention(*plain, **options))
    return type(sliced[0]).__name__


@over("two")
def test_the_results_of_functional_collectives_are_taken(ranks):
    assert ranks.run(on_results_of_collectives) == ["AsyncCollectiveTensor"] * 2


def odd_calls():
    tokens = 8 * dist.get_rank()
    q, k, v = random_inputs("cpu", tokens, tokens, dtype=torch.float16)
    with torch.autocast("cpu"):
        assert distributed.attention(q, k, v, ulysses=2).shape == q.shape
    checkpoint(
        distributed.attention, q, k, v.requires_grad_(), use_reentrant=False
    ).sum().backward()
    with refusal(UnsupportedError, "a ring trains in"):
        distributed.attention(q, k, v, precision="fast", kernel="cpu_portable_fast")
    return distributed.gather(torch.full((1, 5), dist.get_rank())[:, 0], 0).tolist()


@over("two")
def test_autocast_and_a_checkpoint_with_an_empty_share(ranks):
    assert ranks.run(odd_calls) == [[0, 1]] * 2


def bytes_sent(device):
    own, sent = random_inputs(device, 1024, 1024, batch=1, heads=4), {}
    for ulysses in (1, dist.get_world_size()):
        for precision in ("exact", "fast"):
            with counting() as sizes:
                distributed.attention(*own, ulysses=ulysses, precision=precision)
            sent[ulysses, precision] = sum(sizes)
    return sent


@over("two", "four", pytest.param("shared gpu", marks=pytest.mark.gpu))
def test_fast_sends_fewer_bytes(ranks, record_property):
    layout = foveal.quantize.key(random_inputs(ranks.device, dim=128)[1]).layout
    narrow_part = 24 / 512 if layout == "cpu_avx2" else 0  # Of a key, beside a wide key and value.
    for sent in ranks.run(bytes_sent, ranks.device):
        ring, ulysses = (sent[n, "fast"] / sent[n, "exact"] for n in (1, ranks.size))
        assert 0.5 < ring - narrow_part <= 0.55
        assert 0.6 < ulysses <= 0.65
    record_property("shares", (ring, ulysses))


def training_in_8_bits(device):
    whole = [x.requires_grad_() for x in random_inputs(device, 300, 300, heads=4)]
    expected = torch.autograd.grad(foveal.attention(*whole).square().sum(), whole)
    for ulysses in degrees():
        own = [distributed.shard(x.detach()).requires_grad_() for x in whole]
        out = distributed.attention(*own, ulysses=ulysses, precision="fast")
        for x, y in zip(torch.autograd.grad(out.square().sum(), own), expected, strict=True):
            assert _yardstick.error_percent(distributed.gather(x), y.double()) < 3


def test_training_in_8_bits(ranks):
    ranks.run(training_in_8_bits, ranks.device)


def groups_and_meshes():
    whole = random_inputs("cpu", 37, 37, dim=8, dtype=torch.float32)
    expected = foveal.attention(*whole, causal=True)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ulysses", "ring"))
    for group in (mesh, mesh["ring"], mesh.get_group(0), (mesh["ulysses"], mesh["ring"])):
        layout = {"group": group, "sharding": "balanced"}
        out = distributed.attention(
            *(distributed.shard(x, **layout) for x in whole), causal=True, **layout
        )
        torch.testing.assert_close(distributed.gather(out, **layout), expected)
    return distributed.shard(torch.arange(9), 0, sharding="balanced").tolist()


@over("four")
def test_groups_and_meshes(ranks):
    assert ranks.run(groups_and_meshes) == [[0, 1, 8], [2, 7], [3, 6], [4, 5]]


def disagreements():
    q, k, v = random_inputs("cpu", 5, 6, heads=4, dim=8)
    for changes, error, phrases in [
        ({"causal": "top_left"}, InvalidArgumentError, ["causal: False on rank 0", "on rank 1"]),
        ({"v": v[..., :4]}, InvalidArgumentError, ["v without its tokens: [2, 4, 8]", "[2, 4, 4]"]),
        ({"q": q.clone().requires_grad_()}, InvalidArgumentError, ["needing gradients"]),
        ({"ulysses": 2}, InvalidArgumentError, ["ulysses: 1 on rank 0, but 2"]),
        ({"precision": "quick" * 200}, InvalidArgumentError, ["precision is"]),
        ({"key_mask": torch.ones(2, 5) > 0}, InvalidArgumentError, ["key_mask is [2, 5]"]),
        ({"k": None}, InvalidArgumentError, ["k is a NoneType"]),
        ({"kernel": "general_exact"}, UnsupportedError, []),
    ]:
        with refusal(error, *phrases):
            distributed.attention(
                **{"q": q, "k": k, "v": v} | (changes if dist.get_rank() == 1 else {})
            )
    with refusal(InvalidArgumentError, "ulysses is 3"):
        distributed.attention(q, k, v, ulysses=3)
    with refusal(InvalidArgumentError, "diagonal is unclear"):
        distributed.attention(q, k, v, causal=True)
    with refusal(InvalidArgumentError, "disagree on operation"):
        distributed.gather(q) if dist.get_rank() else distributed.attention(q, k, v)
    return distributed.attention(q, k, v).isfinite().all().item()


@over("two", "four")
def test_ranks_that_disagree_all_raise_and_can_go_on(ranks):
    assert ranks.run(disagreements) == [True] * ranks.size


def losing_a_rank(how):
    call = functools.partial(distributed.attention, *random_inputs("cpu", 5, 6, dim=8))
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    dist.barrier()  # Until all have joined it.
    if dist.get_rank() != 1:
        with refusal(BackendError, "another rank"):
            call(group=group)
        return True
    if how == "stalls":
        time.sleep(2.5)
        return None
    with mock.patch.object(dist, "batch_isend_irecv", side_effect=lambda _: os._exit(1)):
        return call(group=group) if how == "dies midway" else os._exit(1)


@pytest.mark.parametrize("how", ["dies", "dies midway", "stalls"])
def test_a_lost_rank_ends_the_others(how):
    with contextlib.closing(Ranks(3)) as ranks:
        assert ranks.run(losing_a_rank, how) == [True, None, True]


def test_without_a_process_group():
    with refusal(InvalidArgumentError, "init_process_group"):
        distributed.attention(*random_inputs("cpu"))
