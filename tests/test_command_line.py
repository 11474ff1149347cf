"""`foveal info`, `foveal bench` and `foveal demo`."""

import dataclasses
import importlib.machinery
import json
import os
import socket
import subprocess
import sys
import types

import pytest
import torch

import foveal
from foveal import _core, _meters
from foveal._cli import cache_demo, contenders, fp8_bench, inputs, layers, shapes
from support.kernels import PRECISIONS
from support.processes import run_python
from support.reference import reference

SMALL_SHAPE = "2,4/2,256,64,causal"
QUICK_BENCH = ("bench", "--shapes", SMALL_SHAPE, "--no-sustained")


@pytest.fixture
def quick_meters(monkeypatch):
    """One call for each timing."""
    monkeypatch.setattr(_meters, "burst_ms", _meters.wall_ms)
    monkeypatch.setattr(_meters, "sustained_ms", _meters.wall_ms)


def results_by(key, report):
    return {result[key]: result for result in json.loads(report)["results"]}


@pytest.mark.usefixtures("quick_meters")
def test_bench_times_the_fp8_operations(command, monkeypatch, device):
    monkeypatch.setitem(fp8_bench._SIZES, device, fp8_bench._Sizes(64, 32, 16))
    monkeypatch.setitem(fp8_bench._DEFAULT_SHAPES, device, "1,2,64,64")
    results = results_by("operation", command("bench", "--fp8", "--device", device, "--json"))
    work = {name: x["per_second"] * x["burst_ms"] / 1000 for name, x in results.items()}
    assert work["cast_transpose"] == pytest.approx(64 * 32 * 4)
    assert work["gemm, split"] == pytest.approx(2 * 32**3)
    assert work["attention_backward 1,2,64,64"] == pytest.approx(10 * 2 * 64**3)
    assert results["LayerNormMLP"]["peer_ms"] > 0
    text = command("bench", "--fp8", "--device", device, "--shapes", SMALL_SHAPE)
    assert "attention_backward" in text
    assert "gemm" not in text
    assert "plain or square" in command("bench", "--fp8", "--shapes", "1,2,64,64,keys", status=1)


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "foveal", "--version"], text=True)
    assert output == f"foveal {foveal.__version__}\n"


@pytest.mark.usefixtures("quick_meters")
def test_bench_times_the_quantizers(command, device):
    arguments = (*QUICK_BENCH, "--quantizers", "--device", device)
    fp8 = results_by("quantizer", command(*arguments, "--json"))["per_channel_fp8"]
    moved_bytes = 1e9 * fp8["terabytes_per_second"] * fp8["burst_ms"]
    assert moved_bytes == pytest.approx(3 * 2 * 2 * 256 * 64)
    assert "per_block_int8" in command(*arguments)
    assert "goes only with" in command(*arguments, "--first-call", status=1)


@pytest.mark.usefixtures("quick_meters")
def test_bench_times_decoding(command, device):
    arguments = ("bench", "--shapes", "2,32/2,1x256,64", "--decode", "--device", device)
    results = results_by("cache", command(*arguments, "--json"))
    read = {name: 1e9 * x["terabytes_per_second"] * x["burst_ms"] for name, x in results.items()}
    tokens = 2 * 2 * 2 * 256
    assert read["tensors"] == pytest.approx(tokens * 128) == read["pages of 16"]
    assert read["int4"] == pytest.approx(tokens * (32 + 8))
    assert results["pages of 16"]["error_percent"] < 0.4 < results["int8"]["error_percent"] < 1.1
    assert "takes plain shapes" in command(*QUICK_BENCH, "--decode", status=1)


def test_bench_times_the_host(command, device):
    results = results_by("call", command("bench", "--host", "--device", device, "--json"))
    assert {"SDPA, beside fast, forced", "flash_attn_func", "xFormers, BMK"} < results.keys()
    assert all(x["native_us"] > 0 and x["other_us"] > 0 for x in results.values())


@pytest.mark.usefixtures("quick_meters")
def test_bench_times_staged_calls(command, device):
    arguments = ("bench", "--shapes", "1,2,256,64", "--staging", "--device", device)
    results = results_by("call", command(*arguments, "--json"))
    plain, staged = (results[f"{name}, making inputs"] for name in ("plain", "staged"))
    assert plain["peak_memory_over_q"] >= 3
    assert staged["peak_memory_over_q"] > 2
    assert "half as a prefix" in command(*arguments)
    assert "goes only with" in command(*arguments, "--quantizers", status=1)


def test_info_names_the_devices_the_compiler_and_the_cache(command, device, nvrtc):
    output = command("info")
    name = torch.cuda.get_device_name() if device == "cuda" else _core.cpu().name
    for fact in (name, *_core.cpu_isas(), str(nvrtc), os.environ["FOVEAL_CACHE_DIR"]):
        assert fact in output


def test_info_says_why_there_is_no_nvrtc(tmp_path):
    code = "from foveal._cli import main; main(['info', '--json'])"
    facts = json.loads(run_python(code, FOVEAL_NVRTC=tmp_path / "missing"))
    assert facts["NVRTC"].startswith("none")
    assert str(tmp_path / "missing") in facts["NVRTC"]


def test_bench_measures_each_forced_kernel_beside_sdpa(command, device):
    ungrouped = ("--shapes", "2,4,256,64,causal")  # PyTorch 2.8 has no fused GQA on a CPU.
    report = command(*QUICK_BENCH, *ungrouped, "--device", device, "--force-8bit", "--json")
    results = results_by("contender", report)
    assert all(results[name]["kernel"].endswith(name) for name in PRECISIONS)
    exact, balanced, fast = (results[name]["error_percent"] for name in PRECISIONS)
    assert 0 < exact < 0.25 < balanced < fast < 4
    assert results["sdpa-flash"]["error_percent"] < 0.25
    assert results["sdpa-math"]["memory_in_q"] > results["exact"]["memory_in_q"] >= 1
    flops = 4 * 2 * 4 * 256 * 256 * 64 / 2
    assert results["fast"]["burst_tflops"] == pytest.approx(
        flops / results["fast"]["burst_ms"] / 1e9
    )
    assert results["fast"]["sustained_ms"] is None


def test_bench_names_the_kernel_that_the_planner_chose(command, device):
    options = ("--device", device, "--precisions", "fast", "--peers", "--json")
    [result] = json.loads(command("bench", "--shapes", "1,2,1x64,64", *options))["results"]
    assert result["kernel"].endswith("decode")
    assert result["sustained_ms"] > 0


def test_bench_writes_a_table_json_and_a_plot(command, tmp_path):
    files = ("--json", tmp_path / "bench.json", "--plot", tmp_path / "bench.png")
    table = command(*QUICK_BENCH, "--device", "cpu", "--peers", "sdpa-flash", "sdpa-cudnn", *files)
    results = results_by("contender", (tmp_path / "bench.json").read_text())
    assert list(results) == ["sdpa-flash", "sdpa-cudnn", *PRECISIONS]
    assert f"sdpa-cudnn cannot run {SMALL_SHAPE}: {results['sdpa-cudnn']['why_not']}" in table
    assert results["exact"]["kernel"] in table
    assert f"{results['exact']['error_percent']:.3f}" in table
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("quick_meters")
def test_bench_plots_quoted_speeds(command, tmp_path):
    table, plot = tmp_path / "peers.csv", tmp_path / "bench.svg"
    arguments = (*QUICK_BENCH, "--device", "cpu", "--peers", "--quoted", table)
    table.write_text(f'Shape,Old,Absent\r\n"{SMALL_SHAPE}", 0.321,\r\n\r\nwan,,5\r\n')
    command(*arguments, "--plot", plot)
    labels = plot.read_text()
    assert "Old, quoted" in labels
    assert "<!-- 321 -->" in labels
    assert "Absent" not in labels
    assert "Add --plot" in command(*arguments, status=1)
    table.write_text(f'shape,$x_^$\n"{SMALL_SHAPE}",1')
    command(*arguments, "--plot", plot)
    assert "x_^" in plot.read_text()
    table.write_text("shape,A\nwan,1")
    assert "no speed for any" in command(*arguments, "--plot", plot, status=1)
    for text, fault in [
        ("", "must begin"),
        ("shape,A\nwan,fast", "A on wan"),
        ("shape,A\nwan,1,5", "more cells"),
    ]:
        table.write_text(text)
        assert fault in command(*arguments, "--plot", plot, status=2)


# Each with the scores that its speed counts, where they do not depend on the draw.
FEATURE_SHAPES = {
    "2,4/2,200x300,64,keys": 2 * 4 * 200 * 300,
    "2,4/2,200x300,64,dense": 2 * 4 * 200 * 300,
    "2,4/2,200x300,64,bias": 2 * 4 * 200 * 300,
    "2,4/2,200x256,64,blocks48x32": 2 * 4 * 200 * 256 / 4,
    "2,4/2,200x300,64,blocks48x32": None,
    "1,4/2,500,64,causal,packed": None,
    "1,4/2,500,64,packed": None,
    "1,4/2,200,64,causal,peaked": 4 * 200 * 200 / 2,
    "1,4/2,200,96/64,causal": 4 * 200 * 200 / 2,
}


@pytest.mark.parametrize("text", FEATURE_SHAPES)
def test_bench_gives_a_feature_to_foveal_to_sdpa_and_to_the_reference(command, device, text):
    options = ("--device", device, "--peers", "sdpa-math", "--force-8bit", "--no-sustained")
    results = results_by("contender", command("bench", "--shapes", text, *options, "--json"))
    assert all(results[name]["kernel"].endswith(name) for name in PRECISIONS)
    exact, balanced, fast = (results[name]["error_percent"] for name in PRECISIONS)
    assert 0 < exact < 0.25 < balanced < fast < 5
    assert results["sdpa-math"]["error_percent"] < 0.25

    given = inputs.generate(shapes.parse(text), device, torch.bfloat16)
    shape = given.shape
    rows = torch.arange(0, shape.queries, 3, device=device)
    expected, _ = reference(given.q, given.k, given.v, **given.options)
    torch.testing.assert_close(given.reference(rows), expected[:, :, rows])

    # With equal scores, a row's sum counts the keys that it sees.
    _, lse = reference(0 * given.q, given.k, given.v, **given.options)
    flops = 2 * (FEATURE_SHAPES[text] or float(lse.exp().sum())) * (shape.dim + shape.value_dim)
    for result in results.values():
        assert result["burst_tflops"] * result["burst_ms"] * 1e9 == pytest.approx(flops)


TRAINING_SHAPES = ("2,4/2,100,32,causal", "1,2,70x90,32/16,bias", "1,2,100,32,causal,packed")


@pytest.mark.parametrize(("which", "work"), [("backward", 2.5), ("both", 3.5)])
def test_bench_times_and_checks_gradients(command, device, quick_meters, which, work):
    options = ("--device", device, "--precisions", "exact", "--peers", "sdpa-math", "--json")
    report = json.loads(command("bench", "--pass", which, "--shapes", *TRAINING_SHAPES, *options))
    assert (report["pass"], len(report["results"])) == (which, 2 * len(TRAINING_SHAPES))
    for result in report["results"]:
        assert 0 < result["error_percent"] < 1
        flops = inputs.generate(shapes.parse(result["shape"]), device, torch.bfloat16).flops()
        assert result["burst_tflops"] * result["burst_ms"] * 1e9 == pytest.approx(work * flops)
        if result["contender"] == "exact":
            assert result["kernel"].endswith("_backward")
            assert ("_exact + " in result["kernel"]) == (which == "both")


def test_bench_passes_on_dropout_and_determinism(command, quick_meters, monkeypatch):
    seen = set()
    attention, sdpa = foveal.attention, torch.nn.functional.scaled_dot_product_attention

    def watch_ours(*operands, **options):
        seen.add(("ours", options["dropout"], options["deterministic"]))
        return attention(*operands, **options)

    def watch_sdpa(*operands, **options):
        seen.add(("sdpa", options["dropout_p"], torch.are_deterministic_algorithms_enabled()))
        return sdpa(*operands, **options)

    monkeypatch.setattr(foveal, "attention", watch_ours)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watch_sdpa)
    options = ("--device", "cpu", "--peers", "sdpa-math", "--pass", "both", "--deterministic")
    report = command("bench", "--shapes", "1,2,64,32,causal,dropout", *options, "--json")
    assert seen == {("ours", 0.1, True), ("sdpa", 0.1, True)}
    assert not torch.are_deterministic_algorithms_enabled()
    for result in json.loads(report)["results"]:
        assert result["why_not"] is result["error_percent"] is None


def test_bench_says_why_a_peer_has_no_backward_pass(command, monkeypatch):
    module = types.ModuleType("sageattention")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    module.sageattn = lambda q, k, v, is_causal: q.detach()
    monkeypatch.setitem(sys.modules, module.__name__, module)
    options = ("--device", "cpu", "--peers", "sage", "--precisions", "exact", "--pass", "backward")
    results = results_by("contender", command(*QUICK_BENCH, *options, "--json"))
    assert "grad" in results["sage"]["why_not"]


def named_options(name):
    """For one head and one channel, which keeps the tensors small."""
    shape = dataclasses.replace(shapes.parse(name), heads=1, kv_heads=1, dim=1, value_dim=1)
    return inputs.generate(shape, "cpu", torch.bfloat16).options


def test_the_named_features_are_as_documented():
    hidden = ~named_options("flux-keys")["mask"][0, 0, 0]
    assert hidden.nonzero().flatten().tolist() == list(range(412, 512))
    dense = named_options("flux-dense")["mask"]
    assert dense.count_nonzero() / 4608**2 == pytest.approx(0.9, abs=0.001)
    assert torch.equal(dense, named_options("flux-dense")["mask"])
    for name, block_rows in {"wan-sparse": 256, "wan-sparse-384": 86}.items():
        blocks = named_options(name)["mask"].blocks[0, 0]
        assert blocks.sum(-1).tolist() == [64] * block_rows
        assert len(blocks.unique(dim=0)) == block_rows
    lengths = named_options("packed")["cu_seqlens"].diff()
    assert (len(lengths), lengths.min(), lengths.max(), lengths.sum()) == (24, 50, 8192, 32768)


def test_bench_compares_a_block_mask_with_the_dense_call_if_that_ran(command, tmp_path):
    dense, sparse, alone = "1,2,256,64", "1,2,256,64,blocks64x64", "1,2,128,64,blocks64x64"
    options = ("--device", "cpu", "--precisions", "exact", "--peers", "--no-sustained")
    table = command("bench", "--shapes", sparse, dense, alone, *options, "--json", tmp_path / "j")
    results = results_by("shape", (tmp_path / "j").read_text())
    gain = results[dense]["burst_ms"] / results[sparse]["burst_ms"]
    assert results[sparse]["gain_over_dense"] == pytest.approx(gain)
    assert results[dense]["gain_over_dense"] is results[alone]["gain_over_dense"] is None
    [row] = (line for line in table.splitlines() if sparse in line)
    assert row.split()[-1] == f"{gain:.2f}"


def test_sdpa_is_not_given_a_huge_mask():
    shape = dataclasses.replace(shapes.parse("wan-sparse"), dim=1, value_dim=1)
    given = inputs.generate(shape, "cpu", torch.bfloat16)
    refusal = pytest.raises(contenders.CannotRunError, match=r"dense mask, of 12\.0 GiB")
    with refusal, contenders.peer("sdpa-flash")(given):
        pass


@pytest.mark.gpu
def test_bench_says_why_foveal_cannot_run(command):
    report = command(*QUICK_BENCH, "--shapes", "1,1,64,520", "--peers", "sdpa-flash", "--json")
    results = results_by("contender", report)
    assert "head dim" in results["fast"]["why_not"]
    assert results["sdpa-flash"]["why_not"]


def test_bench_calls_other_libraries_in_their_own_layout(command, monkeypatch):
    def sageattn(q, k, v, *, is_causal):
        return foveal.attention(q, k, v, causal=is_causal)

    def flash_attn_func(q, k, v, *, causal):
        return sageattn(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)

    for name, function in {"sageattention": sageattn, "flash_attn": flash_attn_func}.items():
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        setattr(module, function.__name__, function)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    report = command(*QUICK_BENCH, "--device", "cpu", "--peers", "sage", "fa2", "fa3", "--json")
    results = results_by("contender", report)
    assert results["sage"]["error_percent"] == results["fa2"]["error_percent"] < 0.25
    assert "not installed" in results["fa3"]["why_not"]

    options = ("--shapes", "1,2,64,64,keys", "--device", "cpu", "--peers", "sage", "fa2", "--json")
    results = results_by("contender", command(*QUICK_BENCH, *options))
    assert all("applies no mask" in results[name]["why_not"] for name in ("sage", "fa2"))


def test_bench_times_first_calls_in_new_processes(command):
    options = ("--device", "cpu", "--precisions", "fast", "--peers", "--first-call", "--json")
    [first_call] = json.loads(command(*QUICK_BENCH, *options))["first_calls"]
    assert first_call["kernel"].endswith("fast")
    assert min(first_call["empty_cache_ms"], first_call["cached_ms"]) > 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench", "--deterministic"], 1, "--pass backward"),
        (["bench", "--shapes", "huge"], 2, "one of long, wan"),
        (["bench", "--shapes", "1,0,64,64"], 2, "not a shape"),
        (["bench", "--shapes", "1,4/3,64,64"], 2, "multiple of KV_HEADS"),
        (["bench", "--shapes", "1,1,8x16,64,causal"], 2, "QUERIES must equal KEYS"),
        (["bench", "--shapes", "1,1,64,64,alibi"], 2, "FEATURE is keys, dense"),
        (["bench", "--shapes", "1,1,64,64,causal,bias"], 2, "goes with causal"),
        (["bench", "--shapes", "2,1,64,64,packed"], 2, "BATCH of 1"),
        (["bench", "--shapes", "1,1,64,64,blocks8x128"], 2, "no larger than"),
        (["bench", "--threads", "0"], 2, "above 0"),
        (["bench", "--json", "no/such/folder.json"], 2, "folder that exists"),
        (["bench", "--plot", "speeds.txt"], 1, ".png"),
        (["demo", "--layers", "no-such-file"], 1, "cannot read layers"),
        (["demo", "--layers", __file__], 1, "cannot read layers"),
    ],
)
def test_bad_arguments_are_explained(command, arguments, status, message):
    assert message in command(*arguments, status=status)


def test_a_missing_gpu_is_explained(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "--device cpu" in command("bench", "--device", "cuda", status=1)


@pytest.mark.parametrize(
    ("arguments", "package"),
    [(["bench"], "rich"), (["bench", "--plot", "x.png"], "matplotlib"), (["demo"], "transformers")],
)
def test_a_missing_package_names_its_extra(command, monkeypatch, arguments, package):
    monkeypatch.setitem(sys.modules, package, None)
    message = command(*arguments, status=1)
    assert package in message
    assert f"foveal[{arguments[0]}]" in message


def test_demo_runs_saved_layers_on_each_forced_kernel(command, device, tmp_path):
    saved = layers.generate("cpu")[:2]
    layers.save(saved, tmp_path / "layers")
    options = ("--device", device, "--layers", tmp_path / "layers", "--json", tmp_path / "json")
    table = command("demo", *options)
    results = results_by("call", (tmp_path / "json").read_text())
    assert all(results[name]["kernel"].endswith(name) for name in PRECISIONS)
    for layer in saved:
        exact, balanced, fast = (results[name]["error_percent"][layer.name] for name in PRECISIONS)
        assert 0 < exact < 0.25 < balanced < fast < 5
        assert f"{fast:.2f}" in table


def test_demo_without_a_network_says_so_and_runs_on_generated_inputs(tmp_path):
    code = """
        import sys
        from foveal._cli import main
        sys.stderr = sys.stdout
        sys.exit(main(["demo", "--device", "cpu"]))
    """
    with socket.socket() as closed:  # Bound but not listening: it refuses every connection.
        closed.bind(("127.0.0.1", 0))
        hub = "http://{}:{}".format(*closed.getsockname())
        output = run_python(code, HF_ENDPOINT=hub, HF_HUB_CACHE=tmp_path, no_proxy="127.0.0.1")
    assert "No network" in output
    assert "generated inputs" in output
    assert "Perplexity" not in output


def test_demo_perplexity_with_8_bit_caches_is_within_1_percent(command, monkeypatch):
    monkeypatch.setattr(cache_demo, "_CACHES", dict(list(cache_demo._CACHES.items())[:3]))
    options = ("--model", "gpt2", "--tokens", 256, "--json")
    if results_by("call", command("demo", *options[:3], 2, "--json"))["sdpa"]["perplexity"] is None:
        pytest.skip("needs GPT-2 from huggingface.co")
    results = results_by("cache", command("demo", "--caches", *options))
    assert [x["bits"] for x in results.values()] == [16, 8.5, 8.5]
    baseline = results.pop("bfloat16")["perplexity"]
    for result in results.values():
        assert baseline != result["perplexity"] == pytest.approx(baseline, rel=0.01)


def test_demo_perplexity_is_close_to_sdpas(command, tmp_path):
    options = ("--model", "gpt2", "--tokens", 512, "--save-layers", tmp_path / "layers", "--json")
    results = results_by("call", command("demo", *options))
    baseline = results["sdpa"]["perplexity"]
    if baseline is None:
        pytest.skip("needs GPT-2 from huggingface.co")
    assert baseline < 100, "the model does not predict English"
    for name, allowed in {"exact": 0.005, "balanced": 0.005, "fast": 0.01}.items():
        assert results[name]["kernel"].endswith(name)
        assert results[name]["perplexity"] == pytest.approx(baseline, rel=allowed)
    assert [layer.q.shape for layer in layers.load(tmp_path / "layers", "cpu")] == [
        (1, 12, 512, 64)
    ] * 12
