"""A shared, damaged or unusable kernel cache costs time, never a result."""

import functools
import hashlib
import os
import signal

import pytest

from foveal import _core
from support.processes import output_of, start_python


def programs():
    return _core.programs(_core.described_gpu(90))


@functools.cache
def intact_cubin():
    return programs()[0].cubin()


@pytest.fixture
def cubin(nvrtc):
    return intact_cubin()


@pytest.fixture
def cache(cubin, tmp_path, monkeypatch):
    """An empty folder, put in place once `cubin` has been built elsewhere."""
    folder = tmp_path / "cache"
    folder.mkdir(0o755)
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(folder))
    return folder


def build():
    return programs()[0].cubin()


def start_builder(nvrtc, program_count=1, prologue=""):
    """Loads the core alone, which starts far sooner than PyTorch. Prints "ready", then hashes."""
    code = f"""
        import hashlib, importlib.util, os
        spec = importlib.util.spec_from_file_location("_core", {_core.__file__!r})
        core = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(core)
        core.nvrtc()
        {prologue}
        print("ready", flush=True)
        for program in core.programs(core.described_gpu(90))[:{program_count}]:
            print(hashlib.sha256(program.cubin()).hexdigest())
    """
    return start_python(code, FOVEAL_NVRTC=nvrtc)


def assert_built(builder, cubin):
    assert output_of(builder).split() == ["ready", hashlib.sha256(cubin).hexdigest()]


def test_a_new_process_reuses_the_file(cache, cubin, nvrtc):
    assert build() == cubin
    [file] = cache.iterdir()
    written = file.stat()
    assert_built(start_builder(nvrtc), cubin)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)
    assert _core.cache() == (str(cache), 1, written.st_size)


def test_processes_share_an_empty_cache_while_one_is_killed(cache, cubin, nvrtc):
    victim = start_builder(nvrtc, program_count=len(programs()))
    builders = [start_builder(nvrtc) for _ in range(7)]
    assert victim.stdout.readline() == "ready\n"
    victim.kill()
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    for builder in builders:
        assert_built(builder, cubin)
    assert build() == cubin
    assert {file.suffix for file in cache.iterdir()} == {".kernel"}


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: content[: len(content) // 2], id="cut_short"),
        pytest.param(lambda content: b"", id="emptied"),
        pytest.param(lambda content: content[:-1] + bytes([content[-1] ^ 1]), id="one_bit"),
    ],
)
def test_a_damaged_file_is_rebuilt(cache, cubin, damage):
    build()
    [file] = cache.iterdir()
    content = file.read_bytes()
    file.write_bytes(damage(content))
    assert build() == cubin
    assert file.read_bytes() == content


def test_the_file_of_another_program_is_not_taken(cache, cubin):
    build()
    [file] = cache.iterdir()
    assert programs()[1].cubin() != cubin
    [other] = set(cache.iterdir()) - {file}
    other.replace(file)
    assert build() == cubin


def test_a_read_only_folder(cache, cubin, nvrtc):
    cache.chmod(0o555)
    give_up_root = "os.getuid() == 0 and os.setuid(65534)"  # Root may write anywhere.
    assert_built(start_builder(nvrtc, prologue=give_up_root), cubin)
    assert not list(cache.iterdir())


def test_a_folder_that_cannot_be_made(cache, cubin, monkeypatch):
    (cache / "file").write_text("kept")
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(cache / "file" / "folder"))
    assert build() == cubin
    assert (cache / "file").read_text() == "kept"


def test_a_full_disk_leaves_nothing_behind(cache, cubin, nvrtc):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert_built(start_builder(nvrtc, prologue=limit), cubin)
    assert not list(cache.iterdir())


@pytest.mark.parametrize("home", [None, "/proc/nowhere"])
def test_without_a_usable_home(cache, cubin, monkeypatch, command, home):
    for name in ("FOVEAL_CACHE_DIR", "XDG_CACHE_HOME", "LOCALAPPDATA", "HOME"):
        monkeypatch.delenv(name, raising=False)
    if home:
        monkeypatch.setenv("HOME", home)
    assert build() == cubin
    assert ("0 kernels" if home else "there is no folder") in command("info")


def test_a_folder_that_others_may_write_is_not_used(cache, cubin, command):
    cache.chmod(0o1777)
    assert build() == cubin
    assert not list(cache.iterdir())
    assert "not trusted" in command("info")
    assert "chmod go-w" in command("precompile", "--arch", "sm_90", status=1)


def test_a_new_cache_is_trusted_whatever_the_umask(cache, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_DIR", str(cache / "new"))
    before = os.umask(0)
    try:
        assert programs()[0].fill_cache()
    finally:
        os.umask(before)
