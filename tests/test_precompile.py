"""`foveal precompile`, which needs no GPU."""

import dataclasses
import os
import re
import shutil
import subprocess

import pytest

from foveal import _core
from foveal._cli import precompile
from foveal._cli.variants import DEFAULT_TABLE, Variant, read_table

NVCC = shutil.which("nvcc", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
ONE_PROGRAM = "dim,dtype,precision\n40,float16,exact\n"


@pytest.fixture
def table(tmp_path):
    def write(text):
        path = tmp_path / "variants.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def sources(sm, **columns):
    return [program.source for program in precompile.programs_for({"": Variant(**columns)}, sm)]


@pytest.mark.usefixtures("nvrtc")
def test_it_fills_the_cache_that_calls_read(command, table, cache):
    arguments = ("precompile", "--arch", "sm_75", "sm_120", "--variants", table(ONE_PROGRAM))
    assert command(*arguments).splitlines() == [
        f"{arch}: 1 program in {cache}" for arch in ("sm_75", "sm_120")
    ]
    written = {file: file.stat().st_mtime_ns for file in cache.iterdir()}
    assert len(written) == 2
    command(*arguments)
    [program] = precompile.programs_for(read_table(table(ONE_PROGRAM)), 120)
    assert program.cubin().startswith(b"\x7fELF")
    assert {file: file.stat().st_mtime_ns for file in cache.iterdir()} == written


@pytest.mark.usefixtures("nvrtc")
def test_a_cache_that_cannot_be_written_is_an_error(command, table, cache):
    cache.write_text("a file")
    errors = command("precompile", "--arch", "sm_80", "--variants", table(ONE_PROGRAM), status=1)
    assert f"{cache}, cannot be written" in errors


@pytest.mark.skipif(NVCC is None, reason="needs nvcc")
@pytest.mark.usefixtures("nvrtc", "cache")
def test_nvcc_compiles_an_emitted_source_by_itself(command, table, tmp_path):
    folder = tmp_path / "sources"
    command("precompile", "--arch=sm_86", "--variants", table(ONE_PROGRAM), "--emit-source", folder)
    [file] = folder.iterdir()
    assert re.fullmatch(r"mma_forward_sm_86_\w+\.cu", file.name)
    options = file.read_text("utf-8").splitlines()[0].partition("nvcc")[2].split()
    subprocess.run([NVCC, *options, "-Werror=all-warnings", file.name], cwd=folder, check=True)
    assert b"foveal_forward" in file.with_suffix(".cubin").read_bytes()


@pytest.mark.parametrize("sm", _core.architectures())
def test_the_default_table_has_both_passes_of_each_type_and_head_dim(sm):
    family = "hopper" if sm == 90 else "mma"
    backward = "general/backward" if sm == 75 else f"{family}/backward"
    programs = precompile.programs_for(DEFAULT_TABLE, sm)
    assert {program.target.rstrip("a") for program in programs} == {f"sm_{sm}"}
    assert any(backward in program.source for program in programs)
    for dim in (40, 64, 80, 96, 128):
        for dtype in ("float16", "bfloat16"):
            own = [x.source for x in programs if f"::{dtype}, .key_dim = {dim}," in x.source]
            forward = [source for source in own if f"{family}/forward" in source]
            assert any(".int8_scores = false" in source for source in forward)
            assert any(".int8_scores = true" in source for source in forward)
            with_fp8 = any(".fp8_values = true" in source for source in forward)
            assert with_fp8 == (sm in (89, 90, 120, 121))
            assert sm == 75 or any(backward in source for source in own)


@pytest.mark.parametrize(
    ("columns", "phrase"),
    [
        ({"value_dim": 32}, ".value_dim = 32"),
        ({"dtype": "float32"}, "general/forward"),
        ({"dtype": "float8_e4m3fn"}, ".input = foveal::DType::float8_e4m3fn"),
        ({"queries": 1, "heads": 32, "kv_heads": 8}, "decode/decode"),
        ({"queries": 1, "page_size": 16}, "decode/decode"),
        ({"page_size": 64, "cu_seqlens": True}, ".paged = true"),
        ({"mask": "keys"}, ".with_seen = true, .mask_rows = false"),
        ({"mask": "boolean"}, ".mask_rows = true"),
        ({"mask": "additive"}, ".mask = {TermLayout(2)"),
        ({"mask": "additive", "keys": 77}, ".mask = {TermLayout(3)"),
        ({"bias": True, "backward": True}, ".bias_gradient = true"),
        ({"window": True}, ".sliding = true"),
        ({"cu_seqlens": True, "backward": True}, ".packed = true"),
        ({"key_lengths": True}, ".ragged = true"),
        ({"alibi": True}, ".alibi = true"),
        ({"softcap": True}, ".softcap = true"),
        ({"sinks": True, "backward": True}, "general/sinks"),
        ({"dropout": True}, ".dropout = true"),
        ({"deterministic": True, "backward": True}, ".deterministic = true"),
    ],
    ids=str,
)
def test_each_column_reaches_the_program(columns, phrase):
    assert any(phrase in source for source in sources(86, dim=64, **columns))
    assert not any(phrase in source for source in sources(86, dim=64, backward=True))


def test_a_window_is_also_compiled_for_keys_that_it_covers():
    assert set(sources(86, dim=64)) < set(sources(86, dim=64, window=True))


@pytest.mark.parametrize(
    "text",
    [
        "dim,dtype,backward\n64,float16,yes\n128,,\n",
        "\ufeffDim; DType; Backward;\r\n64; Float16; TRUE;\r\n;;;\r\n128;;0;\r\n",
        '# Our models; both, really\n\ndim\tdtype\tbackward\r"64"\t"float16"\t1\r128',
    ],
)
def test_a_table_is_read_as_people_save_it(table, text):
    assert list(read_table(table(text)).values()) == [
        Variant(64, dtype="float16", backward=True),
        Variant(128),
    ]


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "has no variants"),
        ("dim\n", "has no variants"),
        ("dim,causal\n64,yes", "line 1: there is no column 'causal'"),
        ("dim,dim\n64,128", "dim comes twice"),
        ("dtype\nfloat16", "line 2: there is no dim"),
        ("dim\n64\n\n6.4", "line 4: dim is '6.4'. Write a whole number"),
        ("dim\n64\n#N/A", "line 3: dim is '#n/a'"),
        ("dim,keys\n64,4,096", "'096' is in a column without a name"),
        ("dim,dtype\n64,half", "dtype is 'half'. Write float16, bfloat16"),
        ("dim,window\n64,128", "window is '128'. Write yes, no"),
        ('dim\n"64', "cannot be read"),
        ("dim\n64".encode("utf-16"), "Save it as CSV in UTF-8"),
        ("dim,heads,kv_heads\n64,8,8\n64,8,3", "line 3: attention:"),
    ],
)
def test_a_bad_table_is_explained_before_anything_is_compiled(command, table, cache, text, phrase):
    assert phrase in command("precompile", "--arch", "sm_80", "--variants", table(text), status=1)
    assert not cache.exists()


def test_an_unknown_architecture_is_explained(command):
    assert "sm_75" in command("precompile", "--arch", "sm_70", status=2)


def test_the_manual_explains_every_column(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "command-line.md").read_text("utf-8")
    section = manual.partition("## foveal precompile")[2]
    assert [x.name for x in dataclasses.fields(Variant) if f"`{x.name}`" not in section] == []
