"""The programs in examples/."""

import runpy
import sys
from pathlib import Path

import pytest

from support.kernels import PRECISIONS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def train_gpt(monkeypatch, capsys):
    """Gives each run's final and held-out loss."""

    def run(*arguments):
        sizes = ["--steps=12", "--batch=4", "--context=32", "--layers=1", "--heads=1"]
        monkeypatch.setattr(sys, "argv", ["train_gpt.py", *sizes, *arguments])
        runpy.run_path(str(EXAMPLES / "train_gpt.py"), run_name="__main__")
        rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
        return {name: (float(final), float(held_out)) for name, final, _, held_out, *_ in rows}

    return run


def test_a_tiny_gpt_learns_in_fp8_and_resumes(train_gpt, device):
    losses = train_gpt("--fp8", f"--device={device}")
    assert losses["bf16"][0] < 5.4
    assert losses["fp8"] != losses["bf16"]
    assert losses["fp8"] == pytest.approx(losses["bf16"], rel=0.02)
    assert losses["fp8_resumed"] == losses["fp8"]


def test_a_tiny_gpt_learns_as_it_does_with_sdpa(train_gpt, tmp_path):
    plot = tmp_path / "losses.png"
    runs = train_gpt("--device=cpu", f"--plot={plot}")
    losses = {name.rpartition("_")[2]: final for name, (final, _) in runs.items()}
    assert list(losses) == ["sdpa", *PRECISIONS]
    assert losses["sdpa"] < 5.4  # Guessing gives 5.55.
    assert losses == pytest.approx(dict.fromkeys(losses, losses["sdpa"]), rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_scaling_estimate_adds_transfers_to_work(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["estimate", "--tokens=64", "--heads=8", "--device=cpu"])
    runpy.run_path(str(EXAMPLES / "scaling_estimate.py"), run_name="__main__")
    rows = [list(map(float, x.split())) for x in capsys.readouterr().out.splitlines()[1:]]
    assert [row[0] for row in rows] == [1, 8, 8, 16, 32, 64, 64]
    assert all(0 < row[3] <= row[4] and 0 < row[5] <= row[6] for row in rows)
