"""`make test-wheel` runs this on a wheel's files alone, where no compiler can be found."""

import shutil
import sys

import torch

import foveal
from foveal import _core

assert _core.__file__.startswith(sys.argv[1])
assert foveal.__file__.startswith(sys.argv[1])
assert not any(map(shutil.which, ["c++", "nvcc"]))

q, k, v = torch.randn(3, 1, 2, 100, 64)
assert foveal.explain(q, k, v).kernel.startswith("cpu_")
expected = torch.nn.functional.scaled_dot_product_attention(q, k, v)
torch.testing.assert_close(foveal.attention(q, k, v), expected)
