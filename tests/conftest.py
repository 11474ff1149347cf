"""Fixtures that spread a test over kernels and devices, and keep the suite apart from the user."""

import fcntl
import inspect
import os
import tempfile
import types

import pytest
import torch

pytest.register_assert_rewrite("support.kernels")

import foveal  # noqa: E402
from foveal import _core, _direct  # noqa: E402
from foveal._cli import main  # noqa: E402
from support.kernels import KERNELS, Kernel, on, why_no_gpu  # noqa: E402
from support.ranks import Ranks  # noqa: E402


def pytest_configure(config):
    config.pluginmanager.register(SpreadSlowTests())
    os.environ.pop("FOVEAL_CPU_ISA", None)
    os.environ.pop("FOVEAL_CHECK", None)
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))
    else:  # The workers of pytest-xdist inherit this folder, and so share their kernels.
        cache = tempfile.TemporaryDirectory(prefix="foveal-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["FOVEAL_CACHE_DIR"] = cache.name


def pytest_make_parametrize_id(val):
    return str(val).removeprefix("torch.") if isinstance(val, torch.dtype) else None


def _is_meaningful(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    kernel = parameters.get("kernel")
    if not isinstance(kernel, Kernel):
        return True
    if not kernel.takes(*(parameters.get(name) for name in ("dtype", "dim", "value_dim"))):
        return False
    return all(
        getattr(kernel, attribute) in ([wanted] if isinstance(wanted, str) else wanted)
        for marker in item.iter_markers("kernels")
        for attribute, wanted in marker.kwargs.items()
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Drops pairings that no machine could run, so that a skip always means something missing."""
    items[:] = filter(_is_meaningful, items)


class SpreadSlowTests:
    """`--dist worksteal` gives each worker a run of the tests. A slow one goes early in each."""

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
        slow = [item for item in items if item.get_closest_marker("slow")]
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
        total = len(items) + len(slow)
        for index, item in enumerate(slow):
            items.insert(index % workers * total // workers + index // workers + 1, item)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(params=[on(kernel.device, kernel, kernel.name) for kernel in KERNELS])
def kernel(request):
    """Every kernel in turn. `@pytest.mark.kernels(precision=..., device=...)` narrows the list."""
    if reason := request.param.why_absent():
        pytest.skip(reason)
    return request.param


@pytest.fixture(params=[on(device, device, device) for device in ("cpu", "cuda")])
def device(request):
    return request.param


RANKS = {
    "two": (2, "gloo", "cpu"),
    "four": (4, "gloo", "cpu"),
    "one on nccl": (1, "nccl", "cuda"),
    "shared gpu": (2, "gloo", "cuda"),
}


@pytest.fixture(scope="session")
def pools():
    started = {name: Ranks(*setup) for name, setup in RANKS.items()}
    yield started
    for pool in started.values():
        pool.close()


@pytest.fixture(params=[on(device, name, name) for name, (*_, device) in RANKS.items()])
def ranks(request, pools):
    """Processes that start on first use, and then serve the other tests."""
    return pools[request.param]


@pytest.fixture
def command(capsys):
    """Runs `foveal` in this process. Gives the output, or the error that is expected."""

    def run(*arguments, status=0):
        try:
            returned = main([str(argument) for argument in arguments])
        except SystemExit as request:
            returned = request.code
        output, errors = capsys.readouterr()
        assert returned == status, errors
        return errors if status else output

    return run


@pytest.fixture
def calls(monkeypatch):
    """Every call that the core runs, forward or backward, and its forward kernel's precision."""
    seen, call_of = [], _direct.call_of

    def record(tensors, values, staged=None):
        call = call_of(tensors, values, staged)
        if inspect.currentframe().f_back.f_globals is vars(_direct):  # Others only ask about it.
            arguments = {name: x for name, x in (tensors | values).items() if x is not None}
            seen.append(types.SimpleNamespace(ran=call.explain().chosen.precision, **arguments))
        return call

    monkeypatch.setattr(_direct, "call_of", record)
    return seen


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def much_memory():
    """Only one worker at a time runs a test that takes gigabytes."""
    with open(os.path.join(os.environ["FOVEAL_CACHE_DIR"], "much_memory.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


@pytest.fixture
def nvrtc():
    """The library's path. In CI its absence is a failure, or the GPU code would go unchecked."""
    try:
        return _core.nvrtc()[0]
    except foveal.BackendError:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip("needs NVRTC")
