"""Pretrained models give the same tokens and labels on `exact` as on their own attention."""

import pytest
import torch

import foveal
from foveal._cli import language_model

transformers = pytest.importorskip("transformers")

SENTENCES = ["Isaac Newton wrote his Opticks in London, for the Royal Society.", "Light is"]


def load(kind, name):
    try:
        language_model._check_hub(name)
    except language_model.OfflineError as reason:
        pytest.skip(str(reason))
    return getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)


def tokens(name, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt")


def on_both(model, run, calls):
    """The host's result, then foveal's."""
    theirs = run()
    assert not calls
    foveal.integrations.transformers.enable(model)
    ours = run()
    assert len(calls) >= model.config.num_hidden_layers
    assert {call.ran for call in calls} == {"exact"}
    return theirs, ours


def test_gpt2_generates_and_learns_alike(calls):
    name = "openai-community/gpt2"
    model, inputs = load("AutoModelForCausalLM", name), tokens(name, SENTENCES, padding_side="left")
    is_predicted = inputs.attention_mask.cumsum(1) > 1
    weight = model.requires_grad_(False).transformer.h[0].attn.c_attn.weight.requires_grad_()
    start = weight.detach().clone()

    def loss():
        return model(**inputs, labels=inputs.input_ids.where(is_predicted, -100)).loss

    def run():
        weight.data.copy_(start)
        text, before = model.generate(**inputs, max_new_tokens=6, do_sample=False), loss()
        weight.data -= 0.01 * torch.autograd.grad(before, weight)[0]
        return text, before, loss()

    theirs, ours = on_both(model, run, calls)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert ours[2] < ours[1]


@torch.no_grad()
def test_bert_finds_the_same_names(calls):
    name = "dslim/bert-base-NER"
    model, inputs = load("AutoModelForTokenClassification", name), tokens(name, SENTENCES)
    theirs, ours = on_both(model, lambda: model(**inputs).logits.argmax(-1), calls)
    assert torch.equal(ours, theirs)
    assert model.config.id2label[int(ours[0, 1])] == "B-PER"


@torch.no_grad()
def test_vit_gives_the_same_labels(calls):
    model = load("AutoModelForImageClassification", "google/vit-base-patch16-224")
    stripes = (torch.arange(224) / 5).sin().expand(1, 3, 224, 224)
    theirs, ours = on_both(model, lambda: model(stripes).logits.topk(5).indices, calls)
    assert torch.equal(ours, theirs)


def test_whisper_hears_the_same(calls):
    name = "openai/whisper-tiny"
    model = load("AutoModelForSpeechSeq2Seq", name)
    chirp = (torch.linspace(0, 130, 48_000) ** 2).sin().numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    options = {"max_new_tokens": 6, "language": "en"}
    assert torch.equal(*on_both(model, lambda: model.generate(features, **options), calls))


def test_t5_translates_alike_with_its_position_bias(calls):
    name = "google-t5/t5-small"
    model = load("AutoModelForSeq2SeqLM", name)
    inputs = tokens(name, [f"translate English to German: {x}" for x in SENTENCES])
    assert torch.equal(*on_both(model, lambda: model.generate(**inputs, max_new_tokens=8), calls))
    assert all(call.bias.stride(-1) == 1 or call.bias.shape[-1] == 1 for call in calls)
    assert calls[0].mask.shape[1:3] == (1, 1)
