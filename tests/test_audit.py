"""The audit, from Python and from the command line."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import foveal
from foveal import InvalidArgumentError, UnsupportedError, _audit, _yardstick
from foveal._audit_report import Measurement
from foveal._sampled_reference import reference_rows
from support.features import normal, offsets, random_mask
from support.kernels import random_inputs
from support.reference import reference
from support.refusals import refusal


class Layer(torch.nn.Module):
    def __init__(self, *operands):
        super().__init__()
        self.operands = operands

    def forward(self, _=None):
        return torch.nn.functional.scaled_dot_product_attention(*self.operands)


def benign(device="cpu"):
    return random_inputs(device, 200, 400, batch=1)


def fragile(device="cpu"):
    """A large channel of k, which q ignores, leaves the others few of the 8 bits."""
    q, k, v = benign(device)
    q[..., ::4], k[..., ::4] = 0, 100 * k[..., ::4]
    return q, k, v


@pytest.fixture
def looser_is_faster(monkeypatch):
    """Times must not decide a test, so each kernel's place in the table stands in for its own."""
    times = {"exact": 3, "balanced": 2, "fast": 1}
    monkeypatch.setattr(_audit, "wall_ms", lambda call, _: times[call.keywords["precision"]])
    monkeypatch.setattr(
        _audit,
        "explain",
        lambda *x, **y: foveal.explain(*x, **y, kernel=_audit.forced_kernel(*x, y)),
    )


def test_a_layer_that_breaks_8_bits_gets_a_wider_precision(device, looser_is_faster):
    model = torch.nn.Sequential(Layer(*benign(device)), Layer(*fragile(device)))
    expected = model(None)
    with foveal.audit(model) as report:
        assert torch.equal(model(None), expected)
    assert report.plan(5).layers == {"0": "fast", "1": "exact"}
    sound, broken = report.layers.values()
    assert report.plan(sound["balanced"].error_percent).layers == {"0": "balanced", "1": "exact"}
    assert broken["exact"].error_percent < 0.3 < 10 < broken["balanced"].error_percent
    for precision, found in sound.items():
        assert found.kernel.endswith(precision)
        out = foveal.attention(*benign(device), precision=precision, kernel=found.kernel)
        whole = _yardstick.error_percent(out, _yardstick.reference(*benign(device))[0])
        assert found.error_percent == pytest.approx(whole, rel=0.05)


def test_shifted_query_channels_show_as_a_loss(device, looser_is_faster):
    q, k, v = benign(device)
    q[..., 5::32] += 200
    model = torch.nn.Sequential(Layer(*benign(device)), Layer(q, k, v))
    with foveal.audit(model) as report:
        model(None)
    sound, shifted = report.layers.values()
    usual = sound["balanced"].error_percent
    assert shifted["balanced"].error_percent > 1.4 > usual  # The budget on N(0, 1) inputs.
    assert report.plan(1.4).layers["1"] == "exact"


def test_a_layer_has_its_worst_error_and_the_sum_of_its_times(looser_is_faster):
    model = torch.nn.Sequential(Layer())
    with foveal.audit(model, every=2) as report:
        for make in (benign, benign, fragile, benign, benign):
            model[0].operands = make()
            model(None)
    assert report.layers["0"]["fast"].error_percent > 10
    assert report.layers["0"]["exact"].milliseconds == 9
    assert str(report).splitlines()[2].split()[4:] == ["9.000", "6.000", "3.000"]


def test_a_plan_takes_8_bits_only_where_they_gain(tmp_path):
    report = foveal.Audit()
    for name, figures in {
        "tie": [(0.2, 1), (1, 1), (1, 1)],
        "slower": [(0.2, 2), (1, 1), (1, 3)],
        "not finite": [(9, 3), (math.inf, 1), (math.inf, 1)],
    }.items():
        pairs = zip(("exact", "balanced", "fast"), figures, strict=True)
        report._add(name, {precision: Measurement(*x, "") for precision, x in pairs})
    assert list(report.plan(2).layers.values()) == ["exact", "balanced", "exact"]
    report.plot(tmp_path / "plot.png", 2)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with refusal(InvalidArgumentError, "max_error is nan"):
        report.plan(math.nan)


@pytest.mark.parametrize("routed_first", [False, True])
def test_a_routed_call_is_measured_once_and_nothing_else_is(looser_is_faster, routed_first):
    model = torch.nn.Sequential(Layer(*benign()))
    state, scopes = torch.get_rng_state(), [foveal.audit(model), foveal.integrations.route_sdpa()]
    with scopes[routed_first] as first, scopes[not routed_first] as second:
        model(None)
        Layer(*fragile())()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(model, None).result()
    assert {x: y["fast"].milliseconds for x, y in (first or second).layers.items()} == {"0": 1}
    assert torch.equal(torch.get_rng_state(), state)


def test_refusals():
    with refusal(UnsupportedError, "no attention call"), foveal.audit(Layer()):
        pass
    with refusal(InvalidArgumentError, "rows is 0"), foveal.audit(Layer(), rows=0):
        pass
    with refusal(InvalidArgumentError, "model is a str"), foveal.audit("gpt2"):
        pass


@pytest.mark.parametrize(
    "options",
    [
        {"causal": "top_left", "scale": 0.3, "softcap": 2.0},
        {"causal": True, "diagonal": 5, "window": (7, None), "sinks": normal("cpu", 4)},
        {"diagonal": "bottom_right", "window": (3, 2), "bias": normal("cpu", 4, 20, 30)},
        {"mask": random_mask("cpu", 20, 30, keep=0.05)},
        {
            "causal": "bottom_right",
            "cu_seqlens": (offsets("cpu", [9, 0, 8]), offsets("cpu", [4, 9, 15])),
        },
        {"cu_seqlens": offsets("cpu", [3, 12], start=2)},
    ],
    ids=", ".join,
)
def test_the_sampled_reference(options):
    keys = 20 if torch.is_tensor(options.get("cu_seqlens")) else 30
    operands, rows = (
        random_inputs("cpu", 20, keys, batch=1, heads=4, kv_heads=2),
        torch.randperm(20),
    )
    expected = reference(*operands, **options)[0][:, :, rows]
    torch.testing.assert_close(reference_rows(*operands, rows, options), expected)


def test_the_command_on_a_file(command, device, tmp_path, looser_is_faster):
    layers = {"sound": benign(), "broken": fragile()}
    tensors = {
        f"{name}.{part}": x for name in layers for part, x in zip("qkv", layers[name], strict=True)
    }
    save_file(tensors, tmp_path / "layers")
    options = ("--device", device, "--max-error", "5%", "--plan", tmp_path / "plan")
    table = command("audit", tmp_path / "layers", *options)
    assert [line.split()[-1] for line in table.splitlines()[3:]] == ["exact", "fast", "4.000"]
    assert foveal.PrecisionPlan.load(tmp_path / "plan").layers == {
        "broken": "exact",
        "sound": "fast",
    }
    assert "--steps has no effect" in command("audit", tmp_path / "layers", "--steps", 1, status=1)
    assert "LAYER.q" in command("audit", tmp_path / "plan", status=1)


def test_the_command_on_a_model(command, tmp_path, calls):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "of": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 3}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
    for part in (model, transformers.PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(tmp_path)
    options = ("--tokens", 300, "--device", "cpu", "--json", "--plan", tmp_path / "plan")
    report = json.loads(command("audit", tmp_path, *options))
    assert list(report["layers"]) == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert all(0 < x["exact"]["error_percent"] < 0.3 for x in report["layers"].values())
    calls.clear()
    foveal.integrations.transformers.enable(model, tmp_path / "plan")
    model(torch.ones(1, 5, dtype=torch.long))
    assert [call.precision for call in calls] == list(report["plan"].values())
