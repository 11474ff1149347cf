"""What `import foveal` offers, and what it leaves alone."""

import types

import foveal
from support.processes import run_python


def test_only_the_listed_names_are_public():
    public = {name for name in vars(foveal) if not name.startswith("_")}
    assert public == set(foveal.__all__) - {"__version__"}
    assert not any(
        isinstance(getattr(foveal, name), types.ModuleType)
        for name in public - {"compat", "distributed", "fp8", "integrations", "nn", "quantize"}
    )


def test_importing_loads_no_nvrtc_and_no_optional_package(tmp_path):
    code = f"""
        import os, sys, torch
        before = set(sys.modules)
        import foveal
        print(sorted({{name.split(".")[0] for name in set(sys.modules) - before}}
                     - sys.stdlib_module_names - {{"torch"}}))
        # The search runs once in a process, so it can only fail now if it has not run yet.
        os.environ["FOVEAL_NVRTC"] = {str(tmp_path / "missing")!r}
        try:
            foveal._core.nvrtc()
        except foveal.BackendError:
            print("not loaded")
    """
    assert run_python(code).splitlines() == ["['foveal']", "not loaded"]


def test_importing_and_eager_calls_load_no_compiler():
    code = """
        import sys, torch
        before = set(sys.modules)
        import foveal
        x = torch.ones(1, 1, 8, 64)
        out, lse = foveal.attention(x, x, x, return_lse=True)
        foveal.merge([out], [lse])
        foveal.scaled_dot_product_attention(x[0], x, x)
        print({"torch._dynamo", "torch._inductor", "sympy"} & (set(sys.modules) - before))
    """
    assert run_python(code) == "set()"


def test_importing_and_a_cpu_call_leave_cuda_unstarted(device):
    code = f"""
        import ctypes, pathlib, torch

        def driver_state():
            if {device == "cuda"}:  # Any call is an error until someone has called cuInit.
                return ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int()))
            return "libcuda.so" in pathlib.Path("/proc/self/maps").read_text()

        before = driver_state()
        import foveal
        foveal.attention(*[torch.ones(1, 1, 8, 64)] * 3)
        print(driver_state() == before, torch.cuda.is_initialized())
    """
    assert run_python(code) == "True False"
