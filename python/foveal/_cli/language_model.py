"""A pretrained language model whose attention layers run on a chosen call."""

from __future__ import annotations

import importlib.resources
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveal._cli.arguments import CommandError
from foveal._cli.layers import Layer
from foveal._cli.output import first_line, note

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M", "gpt2": "openai-community/gpt2"}
DEFAULT_MODEL = "smollm2"
WINDOW_TOKENS = 1024

_ATTENTION_NAME = "foveal_demo"
_HUB_TIMEOUT_SECONDS = 5


class OfflineError(Exception):
    """The model is not on this machine, and cannot be fetched."""


def demo_text() -> str:
    """The passage, without the credit that heads its file."""
    file = importlib.resources.files(__package__) / "demo_text.txt"
    return file.read_text(encoding="utf-8").partition("\n\n")[2]


def _check_hub(name: str) -> None:
    """One short request. transformers would retry each file for minutes."""
    import huggingface_hub

    try:
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception as error:  # The types depend on the HTTP client of the hub's version.
        raise OfflineError(f"cannot fetch {name} ({first_line(error)})") from error


def _load(name: str, tokens: int, local_files_only: bool) -> tuple[Any, list[int]]:
    """The model, and that many tokens of the text. The count is checked before any weights load."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local_files_only)
    text = tokenizer(demo_text(), verbose=False).input_ids
    if not 2 <= tokens <= len(text):
        raise CommandError(f"--tokens is {tokens}, but must be from 2 to {len(text)}.")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation=_ATTENTION_NAME,
        local_files_only=local_files_only,
    )
    return model, text[:tokens]


class LanguageModel:
    """Attention takes BF16 operands. All else is float32, so that only attention's error shows."""

    def __init__(self, name: str, device: str, tokens: int) -> None:
        import transformers

        transformers.AttentionInterface.register(_ATTENTION_NAME, self._attend)
        try:
            model, text = _load(name, tokens, local_files_only=True)
        except OSError:
            _check_hub(name)
            note(f"Downloading {name}.")
            model, text = _load(name, tokens, local_files_only=False)
        self._model = model.to(device).eval()
        self._windows = torch.tensor([text], device=device).split(WINDOW_TOKENS, dim=1)
        self._call: Callable[[Layer], Tensor]
        self._seen: list[Layer] = []

    def _attend(
        self,
        module: torch.nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        *,
        scaling: float | None = None,
        **_: object,
    ) -> tuple[Tensor, None]:
        """Enough for MODELS on whole, unpadded windows, where the mask is plainly causal."""
        if attention_mask is not None:
            raise CommandError("this version of transformers passes a mask. Install another.")
        name = f"layer{len(self._seen):02}"
        scale = q.shape[3] ** -0.5 if scaling is None else scaling
        layer = Layer(name, q.bfloat16(), k.bfloat16(), v.bfloat16(), scale, causal=True)
        self._seen.append(layer)
        return self._call(layer).to(q.dtype).transpose(1, 2).contiguous(), None

    @torch.no_grad()
    def run(self, call: Callable[[Layer], Tensor]) -> tuple[float, list[Layer]]:
        """The perplexity on the text, and the layers of its first window."""
        self._call = call
        loss, predictions = 0.0, 0
        first_layers: list[Layer] = []
        for window in self._windows:
            self._seen = []
            logits = self._model(window, use_cache=False).logits[0, :-1]
            if len(self._seen) != self._model.config.num_hidden_layers:
                raise CommandError(
                    "the model bypassed the attention registry. Update transformers."
                )
            first_layers = first_layers or self._seen
            loss += float(torch.nn.functional.cross_entropy(logits, window[0, 1:], reduction="sum"))
            predictions += len(logits)
        return math.exp(loss / predictions), first_layers
