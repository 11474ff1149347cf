"""The manual's examples run, its signatures are the code's, and its links lead somewhere."""

import inspect
import pathlib
import re
import subprocess
import sys
import types

import pytest
import torch

import foveal
from foveal import _backward, _options
from support.kernels import random_inputs
from support.processes import TIMEOUT_SECONDS, run_python

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, kind="python"):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def tiny_wan():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, attention_head_dim=16, **sizes)


class Pipeline(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = tiny_wan()

    @torch.no_grad()
    def forward(self, prompt, num_inference_steps=1):
        frames = torch.randn(1, 4, 2, 8, 8)
        for step in torch.arange(num_inference_steps):
            frames = self.transformer(frames, step[None], prompt).sample
        return types.SimpleNamespace(frames=frames)


def for_pipelines():
    return {"pipeline": Pipeline(), "prompt": torch.randn(1, 8, 8)}


def for_integrations():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    foveal.PrecisionPlan({}, "fast").save("plan.json")
    return for_pipelines() | {"name": "model", "x": torch.arange(9)[None]}


def for_gemm():
    x8, w8, dy8 = (torch.randn(32, 32).to(torch.float8_e4m3fn) for _ in range(3))
    descales = dict.fromkeys(["x_descale", "w_descale", "dy_descale"], torch.ones(1))
    return {"x8": x8, "w8": w8, "dy8": dy8, "bias": torch.ones(32).bfloat16(), **descales}


def for_staging():
    q, k, v = random_inputs("cpu")
    makers = {"make_q": q.clone, "make_k": k.clone, "make_v": v.clone}
    return {"text_k": k, "text_v": v, "steps": 2, "latents": (q, k, v), "project": tuple, **makers}


def for_training():
    flags = dict.fromkeys(["is_sequences_interleaved", "has_alibi", "is_nl", "save_dp"], False)
    return flags | {
        "is_causal": True,
        "is_training": True,
        "generator": None,
        "qkv": torch.randn(9, 3, 2, 16),
        "d_out": torch.randn(9, 2, 16),
        "cu_seqlens": torch.tensor([0, 4, 9], dtype=torch.int32),
        "p_dropout": 0.1,
        "max_seq_len": 5,
    }


# What a page takes the reader to have, beyond q, k, v and their sizes.
GIVEN = {
    "audit": for_pipelines,
    "development": lambda: {"pytest": pytest},
    "gemm": for_gemm,
    "integrations": for_integrations,
    "sageattention": lambda: dict.fromkeys("qkv", random_inputs("cpu")[0]),
    "staging": for_staging,
    "training": for_training,
}
NEED_A_PROCESS = ("compat", "distributed")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page) and page.stem not in NEED_A_PROCESS],
    ids=lambda page: page.stem,
)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = dict(zip("qkv", random_inputs("cpu"), strict=True))
    names |= {"batch": 2, "heads": 2, "queries": 200, "keys": 333, "torch": torch, "foveal": foveal}
    names |= GIVEN.get(page.stem, dict)()
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)
    assert "out" not in names or names["out"].float().isfinite().all()


def test_the_examples_of_switching_by_import(tmp_path):
    tiny_wan().save_pretrained(tmp_path)
    aliased, with_precision = blocks(ROOT / "docs/compat.md")
    code = f"""
        import torch
        folder, prompt = {str(tmp_path)!r}, torch.randn(1, 8, 8)
        exec({aliased!r})
        pipeline = lambda text: model(torch.randn(1, 4, 2, 8, 8), torch.ones(1), text).sample
        with torch.no_grad(), torch.autocast("cpu"):
            exec({with_precision!r})
        print(image.isfinite().all().item())
    """
    assert run_python(code) == "True"


def test_the_examples_of_several_devices(tmp_path, monkeypatch):
    attention, layers = blocks(ROOT / "docs/distributed.md")
    end = "torch.distributed.destroy_process_group()"
    script = tmp_path / "script.py"
    script.write_text(attention.replace(end, f"x = torch.randn(8, 1024)\n{layers}{end}"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    arguments = [*torchrun, *rendezvous, "--local-addr", "127.0.0.1", script]
    output = subprocess.check_output(arguments, text=True, timeout=TIMEOUT_SECONDS)
    assert output.count("[1, 8, 4096, 128]") == 2


def signatures():
    for page in PAGES:
        for block in blocks(page, "python signature"):
            yield from re.findall(
                r"^foveal\.([\w.]+)\((.*?)\)(?:  #|$)", block, re.DOTALL | re.MULTILINE
            )


@pytest.mark.parametrize(("name", "text"), list(signatures()), ids=lambda x: x[:24].split(",")[0])
def test_a_signature_is_the_codes(name, text):
    real = inspect.signature(eval(f"foveal.{name}"))
    shown = inspect.signature(eval(f"(lambda {text.replace('...', '**more')}: None)")).parameters
    real.bind(*(x for x in shown.values() if x.kind is x.POSITIONAL_OR_KEYWORD))
    keywords = _options.Options.__annotations__ | _backward.BackwardOptions.__annotations__
    for parameter in (x for x in shown.values() if x.default is not x.empty):
        if parameter.name in real.parameters or parameter.name not in keywords:
            assert real.parameters[parameter.name].default == parameter.default


def test_the_support_table_is_the_one_that_the_kernel_table_gives(command):
    """A build for another processor has fewer rows."""
    shown = command("support").splitlines()
    assert len(shown) > 12
    assert set(shown) <= set((ROOT / "docs/support.md").read_text("utf-8").splitlines())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", x).lower().replace(" ", "-") for x in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
