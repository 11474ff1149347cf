"""Stored files that every later release must read. Write a new format's, and never another:

PYTHONPATH=tests python -m support.samples <a staged layout, or "layers">
"""

import pathlib
import sys

import torch

import foveal
from foveal import _core
from foveal.nn._module import FORMAT_VERSION
from support.kernels import reader_of
from support.layers import fp8_state
from support.staging import stage

FOLDER = pathlib.Path(__file__).parents[1] / "data"


def write_sample(layout):
    """Two tiles of keys with means of their own, a padded head dim, a tiny value and a mask."""
    kernel = reader_of(layout)
    q, k, v = kernel.inputs(9, 141, batch=1, heads=1, dim=24, value_dim=8, dtype=torch.float16)
    k[:, :, 128:] += 0.5
    k[..., ::3] += 0.5
    v += 1
    v[:, :, 0] *= 0.01
    mask = torch.arange(141, device=q.device) % 10 != 7
    sample = {
        "inputs": [x.cpu() for x in (q, k, v)],
        "mask": mask.cpu(),
        "staged": [x.to("cpu") for x in stage(kernel, q, k, v, mask=mask)],
    }
    with open(FOLDER / f"staged_v{_core.STAGED_FORMAT_VERSION}_{layout}.pt", "xb") as file:
        torch.save(sample, file)


def fp8_model():
    options = {"history_length": 3}
    return torch.nn.ModuleList(
        [
            foveal.nn.Linear(8, 8, **options),
            foveal.nn.LayerNormLinear(8, 8, **options),
            foveal.nn.LayerNormMLP(8, 12, **options),
            foveal.nn.MultiheadAttention(8, 1, **options),
        ]
    )


def fp8_step(model, x):
    """It uses every slot."""
    with foveal.nn.fp8_autocast(recipe=foveal.nn.Recipe(power_of_two=False)):
        outputs = [layer(x) for layer in model[:3]] + [model[3](x, x / 2, x * 4)[0]]
    sum((y * x).sum() for y in outputs).backward()


def write_layers_sample():
    torch.manual_seed(0)
    model, x = fp8_model(), torch.randn(6, 8)
    for size in (1, 2):
        fp8_step(model, size * x)
    sample = {"state": {key: x.clone() for key, x in model.state_dict().items()}, "x": x}
    fp8_step(model, x)
    with open(FOLDER / f"layers_v{FORMAT_VERSION}.pt", "xb") as file:
        torch.save(sample | {"next": fp8_state(model)}, file)


if __name__ == "__main__":
    write_layers_sample() if sys.argv[1] == "layers" else write_sample(sys.argv[1])
