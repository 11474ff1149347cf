"""Trains a small GPT with PyTorch's SDPA and with each of foveal's precisions, from one seed.

The model predicts bytes. Each precision's own kernel is forced, since the planner would run
sequences this short on an exact one. With --fp8, a model of `foveal.nn` layers is trained in BF16,
in FP8, and in FP8 again with a restart from a checkpoint halfway.
"""

from __future__ import annotations

import argparse
import functools
import io
import math
import pydoc_data.topics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import foveal

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
NewBlock = Callable[[int], nn.Module]
Precision = Literal["exact", "balanced", "fast"]

PRECISIONS: tuple[Precision, ...] = ("exact", "balanced", "fast")
HEAD_DIM = 64
LEARNING_RATE = 1e-3
HELD_OUT_SHARE = 0.1
EVALUATION_BATCHES = 8


class Block(nn.Module):
    def __init__(self, width: int, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.project = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.to_qkv(x).bfloat16().unflatten(-1, (3, -1, HEAD_DIM))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # Each [batch, heads, tokens, dim].
        x = x + self.project(self.attend(q, k, v).transpose(1, 2).flatten(2).float())
        return torch.add(x, self.mlp(x))


class FusedBlock(nn.Module):
    """Its products are in FP8 if `in_fp8`, and otherwise in BF16."""

    def __init__(self, width: int, in_fp8: bool) -> None:
        super().__init__()
        self.in_fp8 = in_fp8
        self.norm = nn.LayerNorm(width)
        self.attention = foveal.nn.MultiheadAttention(width, width // HEAD_DIM, batch_first=True)
        self.mlp = foveal.nn.LayerNormMLP(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16), foveal.nn.fp8_autocast(self.in_fp8):
            x = x + self.attention(self.norm(x), is_causal=True)[0]
            return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, context: int, new_block: NewBlock) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        # Sines and cosines to start from, with which a head soon learns to look at its neighbours.
        angles = torch.arange(context)[:, None] * torch.logspace(0, -3, width // 2)
        self.positions = nn.Parameter(torch.cat([angles.sin(), angles.cos()], dim=1))
        self.blocks = nn.Sequential(*(new_block(width) for _ in range(layers)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss on each byte of the windows after their first."""
        logits = self.predict(self.blocks(self.embed(windows[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Run(NamedTuple):
    losses: Tensor
    held_out_loss: float
    seconds: float


def attentions(example: Tensor) -> dict[str, Attend]:
    """SDPA, then one kernel of each precision, by name."""
    found: dict[str, Attend] = {
        "sdpa": functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    }
    exact = foveal.explain(example, example, example, causal=True)
    if exact.kernel is None:
        raise SystemExit(str(exact))
    for precision in PRECISIONS:
        kernel = f"{exact.kernel.rpartition('_')[0]}_{precision}"
        if kernel in (exact.kernel, *exact.reasons):  # Not every GPU has 8-bit kernels.
            found[kernel] = functools.partial(
                foveal.attention, causal=True, precision=precision, kernel=kernel
            )
    return found


class Trainer:
    def __init__(self, new_block: NewBlock, options: argparse.Namespace) -> None:
        width, steps = options.heads * HEAD_DIM, options.steps
        self.model = GPT(options.layers, width, options.context, new_block).to(options.device)
        parameters = self.model.parameters()
        self.optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer,
            lambda step: (
                min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
            ),
        )
        self._stored: list[Any] = [self.model, self.optimizer, self.schedule]

    def step(self, batch: Tensor) -> Tensor:
        loss: Tensor = self.model(batch)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        self.optimizer.step()
        self.schedule.step()
        return loss.detach()

    def checkpoint(self) -> bytes:
        """The model's `state_dict` has its FP8 scales too."""
        torch.save([part.state_dict() for part in self._stored], file := io.BytesIO())
        return file.getvalue()

    def resume(self, checkpoint: bytes) -> None:
        for part, state in zip(self._stored, torch.load(io.BytesIO(checkpoint)), strict=True):
            part.load_state_dict(state)


def train(
    new_block: NewBlock, text: Tensor, options: argparse.Namespace, restarts: bool = False
) -> Run:
    start = time.perf_counter()
    torch.manual_seed(options.seed)
    trainer = Trainer(new_block, options)

    def batches(part: Tensor, count: int) -> Tensor:
        windows = part.unfold(0, options.context + 1, 1)
        return windows[torch.randint(len(windows), (count, options.batch))]

    split = int(len(text) * (1 - HELD_OUT_SHARE))
    training = batches(text[:split], options.steps)
    evaluation = batches(text[split:], EVALUATION_BATCHES)
    losses = []
    for step, batch in enumerate(training):
        if restarts and step == options.steps // 2:
            checkpoint, trainer = trainer.checkpoint(), Trainer(new_block, options)
            trainer.resume(checkpoint)
        losses.append(trainer.step(batch.long()))
    with torch.no_grad():
        held_out = [trainer.model.eval()(batch.long()) for batch in evaluation]
    return Run(
        torch.stack(losses).cpu(), float(torch.stack(held_out).mean()), time.perf_counter() - start
    )


def compare_attentions(text: Tensor, options: argparse.Namespace) -> dict[str, Run]:
    """All but attention is float32, with TF32 products on a GPU."""
    torch.backends.cuda.matmul.allow_tf32 = text.is_cuda
    shape = (1, options.heads, options.context, HEAD_DIM)
    example = text.new_empty(shape, dtype=torch.bfloat16, requires_grad=True)
    return {
        name: train(functools.partial(Block, attend=attend), text, options)
        for name, attend in attentions(example).items()
    }


def compare_fp8(text: Tensor, options: argparse.Namespace) -> dict[str, Run]:
    """A restart repeats a run bit for bit only if every sum has a fixed order."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        return {
            name: train(
                functools.partial(FusedBlock, in_fp8=name != "bf16"),
                text,
                options,
                name == "fp8_resumed",
            )
            for name in ("bf16", "fp8", "fp8_resumed")
        }
    finally:
        torch.use_deterministic_algorithms(False)


def report(runs: dict[str, Run]) -> None:
    """The final loss is the mean over the last tenth of the steps."""
    final = {
        name: float(run.losses[len(run.losses) * 9 // 10 :].mean()) for name, run in runs.items()
    }
    first = next(iter(runs))
    gap = f"vs {first}"
    print(f"{'Run':22}{'Final loss':>11}{gap:>9}{'Held out':>11}{gap:>9}{'s':>7}")
    for name, run in runs.items():
        print(
            f"{name:22}{final[name]:11.4f}{final[name] / final[first] - 1:+9.2%}"
            f"{run.held_out_loss:11.4f}{run.held_out_loss / runs[first].held_out_loss - 1:+9.2%}"
            f"{run.seconds:7.1f}"
        )


def plot(runs: dict[str, Run], path: Path) -> None:
    from matplotlib.figure import Figure

    first = next(iter(runs))
    figure = Figure(figsize=(7, 5), dpi=150, layout="constrained")
    losses, gaps = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    for name, run in runs.items():
        losses.plot(run.losses, label=name, linewidth=0.8)
        gaps.plot(100 * (run.losses / runs[first].losses - 1), linewidth=0.8)
    losses.set_ylabel("Training loss, nats per byte")
    losses.legend(frameon=False)
    gaps.set(xlabel="Step", ylabel=f"Above {first.upper()}, %")
    figure.savefig(path)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{number} is not positive")
    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the language reference in Python")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    sizes = {"steps": 500, "batch": 16, "context": 512, "layers": 4, "heads": 4}
    for name, size in sizes.items():
        parser.add_argument(f"--{name}", type=positive, default=size, help=f"default: {size}")
    parser.add_argument("--fp8", action="store_true", help="compare FP8 layers with BF16 ones")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="draw the curves there; needs matplotlib")
    options = parser.parse_args()

    try:
        data = options.text.read_bytes() if options.text else reference_manual()
    except OSError as error:
        parser.error(str(error))
    if len(data) < (needed := math.ceil((options.context + 2) / HELD_OUT_SHARE)):
        parser.error(f"the text has {len(data)} bytes, but this context needs {needed}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(options.device)

    runs = (compare_fp8 if options.fp8 else compare_attentions)(text, options)
    report(runs)
    if options.plot:
        plot(runs, options.plot)


def reference_manual() -> bytes:
    """What Python's help() shows for keywords and topics: some 400 kB of English and code."""
    return "\n".join(dict.fromkeys(pydoc_data.topics.topics.values())).encode()


if __name__ == "__main__":
    main()
