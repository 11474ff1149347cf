"""The programs in examples/."""

import runpy
import sys
from pathlib import Path

import pytest

from support.kernels import PRECISIONS

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_tiny_gpt_learns_as_it_does_with_sdpa(tmp_path, monkeypatch, capsys):
    sizes = ["--steps=12", "--batch=4", "--context=32", "--layers=1", "--heads=1"]
    plot = tmp_path / "losses.png"
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--device=cpu", f"--plot={plot}", *sizes])
    runpy.run_path(str(EXAMPLES / "train_gpt.py"), run_name="__main__")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    losses = {name.rpartition("_")[2]: float(loss) for name, loss, *_ in rows}
    assert list(losses) == ["sdpa", *PRECISIONS]
    assert losses["sdpa"] < 5.4  # Guessing gives 5.55.
    assert losses == pytest.approx(dict.fromkeys(losses, losses["sdpa"]), rel=0.01)
    assert plot.read_bytes().startswith(b"\x89PNG")
