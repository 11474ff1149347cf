"""Times one denoising step of Wan 2.1 1.3B at 480p and 81 frames, on SDPA and on foveal.

The weights are random, which changes neither time nor memory. It needs a GPU and diffusers.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
from diffusers import WanTransformer3DModel
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal

STEPS = 3


def measure(step: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, float, float]:
    """The result, the median milliseconds and the peak GiB, weights included."""
    result = step().float().cpu()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return result, 1000 * statistics.median(seconds), torch.cuda.max_memory_allocated() / 2**30


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30)
        latents = torch.randn(1, 16, 21, 60, 104, dtype=torch.bfloat16)  # 32,760 tokens.
        inputs = (latents, torch.tensor([500]), torch.randn(1, 512, 4096, dtype=torch.bfloat16))
    for name, weight in model.named_parameters():  # As from_pretrained converts them.
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()

    def step() -> torch.Tensor:
        return model(*inputs).sample

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        expected, baseline_ms, gibibytes = measure(step)
    print(f"{'SDPA on cuDNN':14}{baseline_ms:6.0f} ms{gibibytes:14.3f} GiB")
    for precision in ("exact", "balanced", "fast"):
        foveal.integrations.diffusers.enable(model, precision)
        result, ms, gibibytes = measure(step)
        difference = (result - expected).norm() / expected.norm()
        print(
            f"{precision:14}{ms:6.0f} ms{baseline_ms / ms:6.2f}x{gibibytes:7.3f} GiB, "
            f"{difference:.2%} from SDPA's result"
        )


if __name__ == "__main__":
    main()
