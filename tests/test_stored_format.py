"""Quantised operands and prefixes in files."""

import io

import pytest
import torch

import foveal
from foveal import quantize
from support import samples
from support.accuracy import assert_accurate, assert_same
from support.features import random_mask
from support.kernels import random_inputs, reader_of
from support.layouts import tokens_first
from support.refusals import refusal
from support.staging import eight_bit, fast_only, relative_error, stage

SAMPLES = sorted(samples.FOLDER.glob("staged_*.pt"))


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=True, **options)


@fast_only
def test_operands_come_back_the_same(kernel):
    inputs = map(tokens_first, kernel.inputs())
    staged = stage(kernel, *inputs)
    copies = loaded(saved(staged))
    assert list(map(repr, copies)) == list(map(repr, staged))
    results, expected = (kernel(*x, return_lse=True) for x in (copies, staged))
    assert_same(results, expected)
    assert results[0].stride() == expected[0].stride()


def test_a_loaded_key_keeps_its_mask():
    q, k, v = random_inputs("cpu", 9, 20, dim=16)
    mask = random_mask("cpu", 20)
    key = loaded(saved(quantize.key(k, mask=mask)))
    assert_same(foveal.attention(q, key, v), foveal.attention(q, key, v, mask=mask))


@eight_bit
def test_a_prefix_comes_back_the_same_by_way_of_the_host(kernel):
    q, k, v = kernel.inputs()
    prefix = quantize.prefix(k, v, precision=kernel.precision, layout=kernel.layout)
    copy = loaded(saved(prefix), map_location="cpu").to(q.device)
    options = {"return_lse": True, **kernel.forcing}
    assert_same(*(foveal.attention_with_prefix(q, x, k, v, **options) for x in (copy, prefix)))


@pytest.mark.parametrize("precision", ["balanced", "fast"])
def test_a_view_stores_only_itself(precision):
    _, k, v = random_inputs("cpu", batch=1, heads=8)
    prefix = quantize.prefix(k, v, precision=precision)
    part, expanded = prefix[:, 2:3], prefix.key[:, 2:3].expand(8)
    assert len(saved(part)) < 1.1 * part.nbytes
    assert len(saved(expanded)) < 1.1 * part.key.nbytes
    assert_same(loaded(saved(part)).key.dequantize(), part.key.dequantize())
    assert_same(loaded(saved(expanded)).dequantize(), expanded.dequantize())


def load_changed(monkeypatch, x, change):
    state = change(x.__getstate__())
    monkeypatch.setattr(type(x), "__getstate__", lambda _: state)
    return loaded(saved(x))


@pytest.fixture
def key():
    return quantize.key(random_inputs("cpu", 9, 20, dim=16)[1])


def test_an_unknown_version_is_refused(monkeypatch, key):
    with refusal(foveal.UnsupportedError, "stored in format 2", "Upgrade foveal"):
        load_changed(monkeypatch, key, lambda state: state | {"version": 2})


def test_an_unknown_layout_is_refused(monkeypatch, key):
    with refusal(foveal.UnsupportedError, 'no layout "sparc"'):
        load_changed(monkeypatch, key, lambda state: state | {"layout": "sparc"})


DAMAGE = {
    "truncated": lambda state: state | {"words": state["words"][..., :-4]},
    "flattened": lambda state: state | {"words": state["words"].flatten()},
    "converted": lambda state: state | {"words": state["words"].float()},
    "more tokens": lambda state: state | {"tokens": 21},
    "negative tokens": lambda state: state | {"tokens": -1},
    "endless tokens": lambda state: state | {"tokens": 2**70},
    "no channels": lambda state: state | {"dim": 0},
    "integers": lambda state: state | {"dtype": torch.int8},
    "text": lambda state: state | {"dim": "16"},
    "no words": lambda state: {name: x for name, x in state.items() if name != "words"},
    "no version": lambda state: {name: x for name, x in state.items() if name != "version"},
    "a list": lambda state: list(state.values()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_state_is_refused_as_it_is_loaded(monkeypatch, key, damage):
    with refusal(foveal.InvalidArgumentError, "QuantizedKey", "damaged", "again"):
        load_changed(monkeypatch, key, DAMAGE[damage])


def test_a_damaged_prefix_is_refused_as_it_is_loaded(monkeypatch, key):
    prefix = quantize.Prefix(key, key.dequantize())
    with refusal(foveal.InvalidArgumentError, "Prefix", "damaged", "again"):
        load_changed(monkeypatch, prefix, lambda state: {"key": state["key"]})


def test_there_are_samples():
    assert SAMPLES


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_sample_stands_for_its_inputs_on_any_host(path):
    sample = loaded(path.read_bytes())
    for name, staged, x in zip("qkv", sample["staged"], sample["inputs"], strict=True):
        tokens = slice(None) if name == "q" else sample["mask"]
        # E4M3 loses up to 3% of normal numbers, and INT8 1.2%.
        error = relative_error(staged.dequantize()[:, :, tokens], x[:, :, tokens])
        assert error < (0.03 if name == "v" else 0.012)


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=[] if "cpu" in x.stem else [pytest.mark.gpu]) for x in SAMPLES],
    ids=lambda path: path.stem,
)
def test_a_sample_is_attended_to_where_its_kernel_exists(path):
    sample = loaded(path.read_bytes())
    kernel = reader_of(sample["staged"][0].layout)
    if reason := kernel.why_absent():
        pytest.skip(reason)
    staged, inputs = ([x.to(kernel.device) for x in sample[name]] for name in ("staged", "inputs"))
    mask = sample["mask"].to(kernel.device)
    out, _ = kernel(*staged, mask=mask, return_lse=True)
    # A quantised Q rounds its product with K's mean, which the promise does not allow for.
    _, lse = kernel(inputs[0], *staged[1:], mask=mask, return_lse=True)
    assert_accurate(out, lse, *inputs, "fast", mask=mask)
