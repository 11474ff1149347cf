"""transformers' models with small random weights, against their own `eager` attention."""

import copy
import inspect

import pytest
import torch

import foveal
from foveal import InvalidArgumentError, UnsupportedError
from support.refusals import refusal

transformers = pytest.importorskip("transformers")
hooks = foveal.integrations.transformers

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,  # So that attention is far from an average.
    "pad_token_id": 0,
    "eos_token_id": None,
}
WINDOW = 6
CONFIGS = {
    "llama": {},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 0.7},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
}
every_model = pytest.mark.parametrize("kind", CONFIGS)


def pair(kind, device="cpu", **changes):
    """The model on `eager`, and on foveal."""
    hooks.register()
    models = []
    for name in ("eager", "foveal"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | CONFIGS.get(kind, {}) | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
        models.append(model.to(device).eval())
    return models


def prompts(device="cpu", tokens=14):
    """Three rows, of which two are padded on the left."""
    ids = torch.randint(1, 99, (3, tokens), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(tokens) >= torch.tensor([[0], [9], [3]])
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


def generate(model, inputs, cache=None, **options):
    if cache is not None:
        names = inspect.signature(model.forward).parameters
        options["cache" if "cache" in names else "past_key_values"] = cache
    return model.generate(
        **inputs, max_new_tokens=9, do_sample=False, disable_compile=True, **options
    )


def cache_options(model, name):
    if name == "foveal":
        return {"cache": hooks.make_cache(model, 30)}
    return {"cache_implementation": name}


def has_dense_mask(call):
    return hasattr(call, "mask") and call.mask.shape[2] > 1


@every_model
def test_a_padded_batch_and_its_gradients(device, kind, calls):
    inputs, results = prompts(device), []
    is_token = inputs["attention_mask"].bool()
    for model in pair(kind, device):
        logits = model(**inputs).logits[is_token]
        results.append([logits, *torch.autograd.grad(logits.square().mean(), model.parameters())])
    assert_close(*results)

    first, second = calls[:2]
    assert (len(calls), first.causal, first.mask.shape) == (4, True, (3, 1, 1, 14))
    assert getattr(first, "window", None) == (None if kind == "llama" else (WINDOW - 1, None))
    assert not hasattr(second, "window")
    assert getattr(first, "softcap", None) == (0.7 if kind == "gemma2" else None)
    assert hasattr(first, "sinks") == (kind == "gpt_oss")


@every_model
@pytest.mark.parametrize("cache", ["dynamic", "static", "foveal"])
def test_generation(device, kind, cache, calls):
    theirs, ours = pair(kind, device)
    options = cache_options(ours, cache)
    assert torch.equal(
        generate(ours, prompts(device), **options), generate(theirs, prompts(device))
    )
    assert len(calls) == 2 * 9
    assert not any(map(has_dense_mask, calls))


@pytest.mark.parametrize("cache", ["static", "foveal"])
def test_a_prompt_in_chunks(cache):
    theirs, ours = pair("gemma2")
    options = cache_options(ours, cache)
    found = generate(ours, prompts(), prefill_chunk_size=5, **options)
    assert torch.equal(found, generate(theirs, prompts()))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_our_cache_is_reordered_and_cropped(device, options):
    theirs, ours = pair("llama", device)
    inputs = {"input_ids": prompts(device)["input_ids"][:1, :5].repeat(1, 3)}
    found = generate(ours, inputs, hooks.make_cache(ours, 40), **options)
    assert torch.equal(found, generate(theirs, inputs, **options))


@pytest.mark.parametrize("storage", ["int8", "fp8", "int4"])
def test_a_quantised_cache_is_read_as_codes_or_by_any_attention(storage, calls):
    options = {"output_logits": True, "return_dict_in_generate": True, "num_beams": 2}
    models = pair("gemma2")
    caches = [hooks.make_cache(x, 30, storage=storage, group_size=16) for x in models]
    theirs, ours = (
        generate(model, prompts(), cache, **options).logits
        for model, cache in zip(models, caches, strict=True)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.3 if storage == "int4" else 0.1)
    assert all(hasattr(call, "k_coefficients") for call in calls)
    assert 0 < caches[1].nbytes < 2 * 2 * 6 * 2 * 30 * 16 * 2


def test_a_copy_of_our_cache_goes_its_own_way_and_a_full_one_raises():
    theirs, ours = pair("llama")
    inputs, cache = {"input_ids": prompts()["input_ids"][:1]}, hooks.make_cache(ours, 22)
    generate(ours, {"input_ids": inputs["input_ids"][:, :4]}, cache)
    cache.crop(4 - cache.get_seq_length())
    for _ in range(2):
        assert torch.equal(generate(ours, inputs, copy.deepcopy(cache)), generate(theirs, inputs))
    with refusal(foveal.CacheFullError, "23 tokens"):
        generate(ours, prompts(tokens=15), hooks.make_cache(ours, 22))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("moshi", {"sliding_window": WINDOW, "ffn_dim": 32}),  # Its masks have no window.
        (
            "jamba",
            {
                "attn_layer_period": 2,
                "attn_layer_offset": 1,
                "use_mamba_kernels": False,
                "num_experts": 2,
            },
        ),
    ],
)
def test_our_cache_keeps_what_the_models_own_would(kind, changes, calls):
    theirs, ours = pair(kind, **changes)
    inputs = {"input_ids": prompts()["input_ids"][:1]}
    options = {"output_logits": True, "return_dict_in_generate": True}
    found = generate(ours, inputs, hooks.make_cache(ours, 30), **options)
    assert_close(found.logits, generate(theirs, inputs, **options).logits)
    assert calls


def test_our_cache_keeps_cross_attention_apart():
    config = transformers.T5Config(
        vocab_size=99,
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    options = {"output_logits": True, "return_dict_in_generate": True, "min_new_tokens": 9}
    expected = generate(model, prompts(), **options).logits
    hooks.enable(model)
    cache = hooks.make_cache(model, 9)
    assert_close(generate(model, prompts(), cache, **options).logits, expected)
    assert cache.self_attention_cache.nbytes > 0


def test_an_encoder_that_never_says_so_is_not_causal(calls):
    model = transformers.SplinterModel(transformers.SplinterConfig(**SIZES)).eval()
    ids = prompts()["input_ids"][:1]
    expected = model(ids)[0]
    hooks.enable(model)
    for module in model.modules():
        module.is_causal = True  # As in layers that only ever ran `eager`.
    assert_close(model(ids)[0], expected)
    assert len(calls) == 2

    q = torch.randn(1, 2, 5, 8)
    found, _ = transformers.AttentionInterface()["foveal"](torch.nn.Module(), q, q, q, None)
    assert_close(found.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, q, q))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_packed_sequences_become_offsets(kind, checkpoints, calls):
    theirs, ours = pair(kind)
    ids, lengths = prompts(tokens=18)["input_ids"][:1].view(2, 9), [3, 6, 9]
    positions = torch.cat([torch.arange(n) for n in lengths]).view(2, 9)
    if checkpoints:
        ours.train().gradient_checkpointing_enable({"use_reentrant": True})
    logits = ours(ids, position_ids=positions, use_cache=False).logits
    logits.sum().backward()
    assert [call.cu_seqlens_q.tolist() for call in calls] == [[0, 3, 9, 18]] * (4 + 2 * checkpoints)
    assert not any(hasattr(call, "mask") for call in calls)
    apart = [theirs(part[None]).logits[0] for part in ids.flatten().split(lengths)]
    assert_close(logits.flatten(0, 1), torch.cat(apart))


def test_a_collators_offsets_hold_even_with_a_cache():
    theirs, ours = pair("llama")
    ids, offsets = prompts()["input_ids"][:1], torch.tensor([0, 5, 14], dtype=torch.int32)
    positions = torch.cat([torch.arange(5), torch.arange(9)])[None]
    found = ours(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(found, torch.cat([theirs(part).logits for part in ids.split([5, 9], 1)], 1))

    _, chunked = pair(
        "llama4_text", attention_chunk_size=4, intermediate_size_mlp=8, num_local_experts=2
    )
    with refusal(UnsupportedError, "chunks would ignore"):
        chunked(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)


@pytest.mark.parametrize("how", ["given", "overlay", "edited"])
def test_any_other_mask_is_read_whole(how, calls):
    results = []
    for model in pair("llama"):
        mask = torch.rand(3, 1, 14, 14, generator=torch.Generator().manual_seed(0)).log()
        if how != "given":
            overlay = (lambda batch, head, query, key: key < 5) if how == "overlay" else None
            mask = transformers.masking_utils.create_causal_mask(
                model.config, torch.empty(3, 14, 0), None, None, or_mask_function=overlay
            )
        if how == "edited":
            mask[:, :, :, :5] = 0
        results.append(model(prompts()["input_ids"], attention_mask=mask).logits)
    assert_close(*results)
    assert [has_dense_mask(call) for call in calls] == [True, True]


def test_a_model_that_does_its_own_attention_stays_right(calls):
    theirs, ours = pair("bloom")
    assert_close(ours(**prompts()).logits[:, -1], theirs(**prompts()).logits[:, -1])
    assert not calls


@pytest.mark.parametrize("case", ["padded", "packed", "static"])
def test_compiled_without_a_break(case, calls):
    theirs, ours = pair("gemma2", num_hidden_layers=1)
    ours.forward = torch.compile(ours.forward, fullgraph=case != "static", backend="eager")
    if case == "static":
        found = generate(ours, prompts(), cache_implementation="static")
        assert torch.equal(found, generate(theirs, prompts()))
    else:
        inputs = prompts() | {"use_cache": False}
        if case == "packed":
            inputs |= {"attention_mask": None, "position_ids": torch.arange(14)[None] % 5}
        assert_close(ours(**inputs).logits[:, -1], theirs(**inputs).logits[:, -1])
    assert calls


def test_autocast_gives_the_kernels_one_type(device, calls):
    theirs, ours = pair("llama", device)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (model(**prompts(device)).logits[:, -1] for model in (ours, theirs))
    assert (found - expected).norm() < 0.04 * expected.norm()
    assert {x.dtype for call in calls for x in (call.q, call.k, call.v)} == {torch.bfloat16}


def test_a_precision_for_all_models_and_a_plan_for_one(calls):
    planned, other = pair("llama")
    hooks.register("balanced")
    hooks.enable(planned, foveal.PrecisionPlan({"model.layers.1": "fast"}))
    for model in (planned, other):
        model(**prompts())
    assert [call.precision for call in calls] == ["exact", "fast", "balanced", "balanced"]


def test_refusals():
    theirs, ours = pair("llama")
    with refusal(InvalidArgumentError, "'quick'"):
        hooks.register("quick")
    with refusal(InvalidArgumentError, '"layers.1"', 'nearest is "model.layers.1"'):
        hooks.enable(theirs, foveal.PrecisionPlan({"layers.1": "fast"}))
    assert theirs.config._attn_implementation == "eager"
    with refusal(InvalidArgumentError, "Linear"):
        hooks.enable(torch.nn.Linear(1, 1))
    with refusal(UnsupportedError, "output_attentions"):
        ours(**prompts(), output_attentions=True)
    with refusal(InvalidArgumentError, "'int3'"):
        hooks.make_cache(ours, 9, storage="int3")
    with refusal(InvalidArgumentError, "model is a int"):
        hooks.make_cache(9, 9)
    attend, q = transformers.AttentionInterface()["foveal"], torch.randn(1, 2, 5, 8)
    for name, words in (
        ("indices", "list of keys"),
        ("block_indices", "list of keys"),
        ("sinks", "each query"),
    ):
        with refusal(UnsupportedError, words):
            attend(ours, q, q, q, None, **{name: q[..., :1]})
