"""A sample of every GPU kernel family under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import foveal
from foveal import fp8, quantize
from foveal.compat.flash_attn import flash_attn_with_kvcache
from support.caches import cache_of
from support.features import additive, integers, normal, offsets, random_mask, slopes
from support.fp8 import E4M3, E5M2, scalar
from support.kernels import DECODERS, KERNELS, TUNED, Kernel, random_inputs
from support.processes import TIMEOUT_SECONDS
from support.quantizers import everything, round_trip

SANITIZER = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
QUERIES, KEYS = 230, 601


def inputs(heads=2, **shape):
    """More tiles than a ring has stages, ending in a short block and a short tile."""
    return random_inputs("cuda", QUERIES, KEYS, batch=1, heads=heads, kv_heads=1, **shape)


def mask_and_offsets():
    """A mask with unseen keys, sound offsets of queries and of keys, and garbage ones."""
    return (
        random_mask("cuda", QUERIES, KEYS) & random_mask("cuda", KEYS, keep=0.99),
        (offsets("cuda", [30, 0, 190]), offsets("cuda", [500, 9, 80])),
        integers("cuda", [2**31 - 1, -7, 100, 90, 2**30]),
    )


def sample_calls():
    mask, packed, garbage = mask_and_offsets()
    padded_bias = normal("cuda", QUERIES, KEYS + 7, dtype=torch.bfloat16)
    crowd = 70  # More blocks than multiprocessors.
    yield inputs(crowd), {"causal": "bottom_right", "return_lse": True}
    yield inputs(crowd, dim=72), {"mask": mask, "cu_seqlens": packed, "sinks": normal("cuda", 1)}
    yield (
        inputs(dim=64),
        {"cu_seqlens": (garbage, garbage), "key_lengths": garbage[1:], "mask": mask},
    )
    yield inputs(), {"bias": padded_bias[:, :KEYS], "mask": additive(mask), "softcap": 9.0}
    yield (
        inputs(dim=256, dtype=torch.float8_e4m3fn),
        {
            "mask": foveal.BlockMask(random_mask("cuda", 3, 10), (100, 64)),
            "alibi_slopes": slopes("cuda", 2),
            "diagonal": 0,
        },
    )


def sample_training_calls():
    mask, packed, garbage = mask_and_offsets()
    yield inputs(), {"causal": "bottom_right", "deterministic": True}
    yield inputs(dim=40), {"cu_seqlens": packed, "mask": mask, "dropout": 0.1}
    yield inputs(dim=40), {"cu_seqlens": (packed[0], garbage[:4]), "mask": mask, "dropout": 0.1}
    terms = {"bias": additive(mask, hidden=-1e9), "sinks": normal("cuda", 2) - 1e9}
    terms["bias"][0] = -1e9
    yield inputs(), terms
    balanced = {"precision": "balanced", "kernel": f"{TUNED}_balanced"}
    yield inputs(dim=72), {"cu_seqlens": packed, "out_dtype": torch.float32, **balanced}
    yield inputs(dim=256), {"causal": "top_left", **balanced}


def infer(kernel, inputs, options):
    return kernel(*inputs, **options)


def train(inputs, options):
    """Without autograd, which would compile one backward pass after the other."""
    if "dropout" in options:
        options["dropout_state"] = integers("cuda", [1, 2]).long()
    out, lse = foveal.attention(*inputs, **options, return_lse=True)
    options.pop("out_dtype", None)
    options["forward_kernel"] = options.pop("kernel", None)
    terms = [name for name in ("bias", "sinks") if name in options]
    foveal.attention_backward(torch.ones_like(out), *inputs, out, lse, terms=terms, **options)


def merge():
    q = inputs()[0]
    lse = q[..., 0].float().requires_grad_()
    foveal.merge([q, q], [lse, lse])[0].sum().backward()


def stage(options):
    q, k, v = inputs(dim=72)
    mask = options.get("mask")
    staged = (quantize.query(q), quantize.key(k, mask=mask), quantize.value(v, mask=mask))
    foveal.attention(*staged, **options)


def inference_jobs():
    jobs = [(infer, k, *call) for call in sample_calls() for k in KERNELS if k.device == "cuda"]
    long_rows = random_inputs(
        "cuda", 20, 8300, batch=1, heads=1, dim=40
    )  # Their sums are set aside.
    return [*jobs, (infer, Kernel(TUNED, "exact"), long_rows, {})]


def training_jobs():
    return [(merge,), *((train, *call) for call in sample_training_calls())]


def staging_jobs():
    mask, packed, _ = mask_and_offsets()
    plain = [
        (everything, normal("cuda", 2, 3, KEYS, dim, dtype=torch.bfloat16)) for dim in (72, 45)
    ]
    parcels = [(round_trip, x, 16, x[:, :, 0]) for _, x in plain]
    return [
        *plain,
        *parcels,
        (stage, {"mask": mask[0]}),
        (stage, {"cu_seqlens": packed, "return_lse": True}),
    ]


def convert_and_normalize(rows, columns):
    x, history = (
        normal("cuda", rows, columns, dtype=torch.bfloat16),
        torch.zeros(300, 2, device="cuda"),
    )
    pair = fp8.cast_transpose(x, E5M2, amax=history[0, 0], gelu_input=x, sums_dtype=x.dtype)
    fp8.transpose(pair.out)
    _, mean, rstd = fp8.layer_norm(x, x[0], x[1], dtype=E4M3, amax=history[0, 1])
    fp8.layer_norm_backward(x, x, mean, rstd, x[0])
    fp8.update_scales(history, *torch.ones(2, 2, device="cuda"), E4M3)


def train_in_fp8(dim, options, scales=()):
    operands = inputs(dim=dim, dtype=E4M3)
    kernel = "hopper_fast" if TUNED == "hopper" else "mma_exact"
    out, lse, _ = fp8.attention(operands, precision="fast", kernel=kernel, **options)
    options = options | dict.fromkeys(scales, scalar("cuda", 1))
    fp8.attention_backward(out, operands, out, lse, product_amax=scalar("cuda", 0), **options)


def fp8_jobs():
    mask, packed, _ = mask_and_offsets()
    return [
        *[(convert_and_normalize, *shape) for shape in ((296, 2056), (131, 767))],
        (train_in_fp8, 128, {"cu_seqlens": packed}),
        (train_in_fp8, 48, {"mask": mask}),
        (train_in_fp8, 128, {"cu_seqlens": packed}, ("weight_scale", "product_scale")),
    ]


def read_cache(kernel, queries):
    """With sound indices, and then with garbage."""
    q, k, v = random_inputs("cuda", queries, 300, batch=3, heads=4, kv_heads=1, dim=96)
    _, stored, where = cache_of(k, v, [300, 0, 77], "pages64", ("wide", "int4x4"), "cuda")
    kernel(q, *stored, causal="bottom_right", **where)
    garbage = mask_and_offsets()[2]
    where["page_table"][:, ::2] = -(2**40)
    where |= {"key_lengths": garbage[2:], "cache_index": garbage[:3], "key_starts": garbage[1:4]}
    kernel(q, *stored, causal="bottom_right", **where)


def overfill_cache():
    rotary = foveal.Rotary(*normal("cuda", 2, 50, 10))
    cache = foveal.KVCache(
        2, 50, 2, 32, device="cuda", storage=("int4", "fp8"), page_size=16, pages=7, rotary=rotary
    )
    for _ in range(2):
        cache.attend(*random_inputs("cuda", 20, 20, dim=32), sequences=[1, 0])
    for sequences in ([0, 1], [9, -1]):
        with pytest.raises(foveal.FovealError):
            cache.attend(*random_inputs("cuda", 10, 10, dim=32), sequences=sequences)
    cache.truncate([1, 0])


def write_by_garbage_books():
    q, k, v = (x.transpose(1, 2) for x in random_inputs("cuda", 5, 16, batch=3, dim=32))
    garbage, tables = mask_and_offsets()[2], normal("cuda", 2, 20, 8)
    for lengths in (garbage[:3], integers("cuda", [0, 13, 30])):
        table = integers("cuda", [[2, 9], [0, 1], [-1, 2**30]])
        flash_attn_with_kvcache(q, k, v, q, q, *tables, cache_seqlens=lengths, block_table=table)


def cache_jobs():
    readers = [
        (DECODERS[0], 1),
        (DECODERS[0], 9),
        *((k, 70) for k in KERNELS if k.device == "cuda"),
    ]
    return [(overfill_cache,), (write_by_garbage_books,), *((read_cache, *x) for x in readers)]


SAMPLES = {
    "inference": inference_jobs,
    "training": training_jobs,
    "staging": staging_jobs,
    "fp8": fp8_jobs,
    "caches": cache_jobs,
}


def run_sample(name, threads):
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda job: job[0](*job[1:]), SAMPLES[name]()))
    torch.cuda.synchronize()
    print(len(results), "calls ran")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(SANITIZER is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "verdict"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")]
)
@pytest.mark.parametrize("sample", SAMPLES)
def test_the_sanitizer_finds_nothing(tool, verdict, sample):
    # The sanitizer loses track of launches from several threads. So this compiles them beforehand.
    script = [sys.executable, __file__, sample]
    subprocess.run([*script, str(os.cpu_count())], timeout=TIMEOUT_SECONDS, check=True)
    result = subprocess.run(
        [
            SANITIZER,
            "--tool",
            tool,
            "--port",  # By default all sanitizers share ten, and these tests start together.
            str(61000 + 40 * list(SAMPLES).index(sample) + 20 * (tool == "racecheck")),
            "--launch-timeout",  # Importing PyTorch on a busy machine outlasts the default.
            "90",
            "--kernel-name",
            "kns=foveal",
            *script,
            "1",
        ],
        # Otherwise an access that leaves a tensor would stay inside PyTorch's pool.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    assert f"{len(SAMPLES[sample]())} calls ran" in result.stdout, result.stdout + result.stderr
    assert verdict in result.stdout, result.stdout


if __name__ == "__main__":
    run_sample(sys.argv[1], int(sys.argv[2]))
