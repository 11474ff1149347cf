"""`foveal info`, `foveal bench` and `foveal demo`."""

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
from foveal import _core
from foveal._cli import layers, main
from support.kernels import PRECISIONS
from support.processes import run_python

SMALL_SHAPE = "2,4/2,256,64,causal"
QUICK_BENCH = ("bench", "--shapes", SMALL_SHAPE, "--no-sustained")


@pytest.fixture
def command(capsys):
    """Runs in this process. Gives the output, or if a failure is expected, the error."""

    def run(*arguments, status=0):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as request:
            returned = request.code
        output, errors = capsys.readouterr()
        assert returned == status, errors
        return errors if status else output

    return run


def results_by(key, report):
    return {result[key]: result for result in json.loads(report)["results"]}


def test_the_package_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "foveal", "--version"], text=True)
    assert output == f"foveal {foveal.__version__}\n"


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
    report = command(*QUICK_BENCH, "--device", device, "--force-8bit", "--json")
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
    assert result["kernel"].endswith("exact")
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


def test_bench_times_first_calls_in_new_processes(command):
    options = ("--device", "cpu", "--precisions", "fast", "--peers", "--first-call", "--json")
    [first_call] = json.loads(command(*QUICK_BENCH, *options))["first_calls"]
    assert first_call["kernel"].endswith("fast")
    assert min(first_call["empty_cache_ms"], first_call["cached_ms"]) > 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bench", "--shapes", "huge"], 2, "one of long, wan"),
        (["bench", "--shapes", "1,0,64,64"], 2, "not a shape"),
        (["bench", "--shapes", "1,4/3,64,64"], 2, "multiple of KV_HEADS"),
        (["bench", "--shapes", "1,1,8x16,64,causal"], 2, "QUERIES must equal KEYS"),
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


def test_demo_perplexity_is_close_to_sdpas(command, tmp_path):
    options = ("--model", "gpt2", "--tokens", 1024, "--save-layers", tmp_path / "layers", "--json")
    results = results_by("call", command("demo", *options))
    baseline = results["sdpa"]["perplexity"]
    if baseline is None:
        pytest.skip("needs GPT-2 from huggingface.co")
    assert baseline < 100, "the model does not predict English"
    for name, allowed in {"exact": 0.005, "balanced": 0.005, "fast": 0.01}.items():
        assert results[name]["kernel"].endswith(name)
        assert results[name]["perplexity"] == pytest.approx(baseline, rel=allowed)
    assert [layer.q.shape for layer in layers.load(tmp_path / "layers", "cpu")] == [
        (1, 12, 1024, 64)
    ] * 12
