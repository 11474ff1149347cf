"""Fill the kernel cache for kinds of GPU that this machine need not have."""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import foveal
from foveal import _core
from foveal._cli import arguments, output
from foveal._cli.arguments import CommandError
from foveal._cli.described import tensor
from foveal._cli.info import why_no_cache
from foveal._cli.variants import DEFAULT_TABLE, Variant, read_table

# Long rows sum their gradients another way, which is another program.
_SHORT_AND_LONG_KEYS = (4096, 131072)
_OWN_INCLUDE = re.compile(r'^#include "(.+)"$|^#pragma once$', re.MULTILINE)


def _extras(variant: Variant, keys: int, wide: str) -> dict[str, _core.TensorFacts]:
    scores, per_head = (1, 1, variant.queries, keys), tensor("float32", variant.heads)
    mask_type = wide if variant.mask == "additive" else "bool"
    mask_shape = (keys,) if variant.mask == "keys" else scores
    extras = {
        "mask": (variant.mask != "none", tensor(mask_type, *mask_shape)),
        "bias": (variant.bias, tensor(wide, *scores)),
        "cu_seqlens_q": (variant.cu_seqlens, tensor("int32", 2)),
        "cu_seqlens_k": (variant.cu_seqlens and not variant.page_size, tensor("int32", 2)),
        "key_lengths": (variant.key_lengths or variant.page_size, tensor("int32", 1)),
        "page_table": (variant.page_size, tensor("int32", 1, keys // (variant.page_size or 1))),
        "alibi_slopes": (variant.alibi, per_head),
        "sinks": (variant.sinks, per_head),
        "dropout_state": (variant.dropout, tensor("int64", 2)),
    }
    return {name: x for name, (wanted, x) in extras.items() if wanted}


def _calls(variant: Variant, keys: int) -> Iterator[_core.Call | _core.BackwardCall]:
    wide = "bfloat16" if variant.dtype.startswith("float8") else variant.dtype
    rows = (1, variant.heads, variant.queries)
    tokens = (1, variant.kv_heads or variant.heads, variant.page_size or keys)
    value_dim = variant.value_dim or variant.dim
    shapes = {"q": (*rows, variant.dim), "k": (*tokens, variant.dim), "v": (*tokens, value_dim)}
    q, k, v = (tensor(variant.dtype, *shape) for shape in shapes.values())
    out, extras = tensor(wide, *rows, value_dim), _extras(variant, keys, wide)
    options = {
        "precision": variant.precision,
        "window": (1, None) if variant.window else None,
        "diagonal": "bottom_right" if variant.window or variant.alibi else None,
        "softcap": 1.0 if variant.softcap else None,
        "dropout": 0.5 if variant.dropout else None,
        "deterministic": variant.deterministic,
    }

    def call(**more: object) -> _core.Call:
        return _core.call({"q": q, "k": k, "v": v, "out": out, **extras}, options | more, 1)

    yield call()
    yield call(return_lse=True)
    if variant.backward:
        tensors = {f"grad_{name}": tensor(wide, *shape) for name, shape in shapes.items()}
        tensors |= {"grad_out": out, "lse": tensor("float32", *rows)}
        training = call(return_lse=True, with_backward=True)
        yield _core.backward_call(training, tensors, None)
        if learned := [name for name in ("bias", "sinks") if name in extras]:
            tensors |= {f"grad_{name}": tensor("float32", *extras[name][1]) for name in learned}
            yield _core.backward_call(training, tensors, None)


def _programs_of(place: str, variant: Variant, gpu: _core.DeviceInfo) -> list[_core.Program]:
    lengths = (variant.keys,) if variant.keys else _SHORT_AND_LONG_KEYS
    # A window that is longer than the keys is none.
    forms = dict.fromkeys([variant, dataclasses.replace(variant, window=False)])
    try:
        calls = [call for form in forms for keys in lengths for call in _calls(form, keys)]
        return [program for call in calls for program in call.programs(gpu)]
    except foveal.FovealError as error:
        raise CommandError(f"{place}: {error}") from None


def programs_for(table: Mapping[str, Variant], sm: int) -> list[_core.Program]:
    """Each once."""
    gpu = _core.described_gpu(sm)
    programs = {x.source: x for row in table.items() for x in _programs_of(*row, gpu)}
    return list(programs.values())


def standalone_source(program: _core.Program) -> str:
    """With the headers in place of their names."""
    headers = dict(_core.embedded_sources())

    def expand(text: str) -> str:
        return _OWN_INCLUDE.sub(lambda match: expand(headers.pop(match[1], "")), text)

    command = f"nvcc -std=c++20 --expt-relaxed-constexpr -arch={program.target} -cubin"
    return f"// From foveal {foveal.__version__}. Compile with: {command}\n{expand(program.source)}"


def _emit(program: _core.Program, folder: Path) -> None:
    header = Path(program.source.split('"')[1]).relative_to("cuda/device").with_suffix("")
    digest = hashlib.sha256(program.source.encode()).hexdigest()[:12]
    file = folder / f"{'_'.join(header.parts)}_{program.target}_{digest}.cu"
    file.write_text(standalone_source(program), encoding="utf-8")


def _fill_cache(programs: list[_core.Program], jobs: int) -> None:
    pool = ThreadPoolExecutor(jobs)
    try:
        for stored in pool.map(_core.Program.fill_cache, programs):
            if not stored:
                raise CommandError(
                    f"the kernel cache, {_core.cache()[0]}, cannot be written. "
                    "Set FOVEAL_CACHE_DIR to a folder that can."
                )
    finally:
        pool.shutdown(cancel_futures=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arch",
        required=True,
        nargs="+",
        action="extend",
        choices=[f"sm_{sm}" for sm in _core.architectures()],
        metavar="sm_XX",
        help="one or more of %(choices)s",
    )
    parser.add_argument(
        "--variants",
        type=Path,
        metavar="FILE",
        help="a CSV table of calls; default: head dims 40, 64, 80, 96 and 128, in float16 and "
        "bfloat16, forward and backward",
    )
    parser.add_argument(
        "--emit-source", type=Path, metavar="FOLDER", help="also write each program as a .cu file"
    )
    parser.add_argument("--jobs", type=arguments.positive, help="at once; default: one per core")


def run(options: argparse.Namespace) -> None:
    table = read_table(options.variants) if options.variants else DEFAULT_TABLE
    planned = {arch: programs_for(table, int(arch.removeprefix("sm_"))) for arch in options.arch}
    if reason := why_no_cache():
        raise CommandError(f"there is no kernel cache: {reason}")
    folder = _core.cache()[0]
    for arch, programs in planned.items():
        if options.emit_source:
            options.emit_source.mkdir(parents=True, exist_ok=True)
            for program in programs:
                _emit(program, options.emit_source)
        output.note(f"Compiling for {arch} with NVRTC {_core.nvrtc()[1]}.")
        _fill_cache(programs, options.jobs or os.cpu_count() or 1)
        print(f"{arch}: {len(programs)} program{'s' * (len(programs) > 1)} in {folder}")
