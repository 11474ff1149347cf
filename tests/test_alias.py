"""`foveal.compat.alias`. It lasts as long as the process, so each test has its own."""

import os

import pytest

import foveal
from support.processes import run_python
from support.refusals import refusal


@pytest.fixture
def with_real_package(tmp_path):
    """The environment of a process in which another `sageattention` is installed."""
    for name, text in {
        "sageattention/__init__.py": "from . import quant",
        "sageattention/quant.py": "",
        "sageattention/triton.py": "",
        "sageattention-1.0.6.dist-info/METADATA": "Name: sageattention\nVersion: 1.0.6\n",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    paths = [str(tmp_path), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "FOLDER": tmp_path}


def test_imports_and_version_checks_find_ours(with_real_package):
    code = """
        import importlib, importlib.util, os, pkgutil, sys, warnings
        from importlib import metadata
        import foveal
        warnings.simplefilter("error")
        foveal.compat.alias("sageattention")
        finders = list(sys.meta_path)
        foveal.compat.alias("sageattention")
        assert sys.meta_path == finders

        assert "foveal" in importlib.util.find_spec("sageattention").origin
        assert metadata.version("sageattention") == metadata.version("SageAttention") == "2.2.0"
        assert "foveal" in metadata.distribution("sageattention").metadata["Summary"]
        assert set(metadata.packages_distributions()["sageattention"]) == {"sageattention"}
        assert [x.version for x in metadata.distributions(path=[os.environ["FOLDER"]])] == ["1.0.6"]
        assert metadata.distribution("torch").name == "torch"
        assert not metadata.entry_points(group="sageattention")

        from sageattention.core import sageattn
        import sageattention
        from foveal.compat import sageattention as ours
        assert sageattention is ours and sageattn is ours.sageattn
        assert ours.__spec__.name == ours.__name__ == "foveal.compat.sageattention"
        for _, name, _ in pkgutil.iter_modules(ours.__path__):
            if not name.startswith("_"):
                assert getattr(ours, name) is importlib.import_module(f"sageattention.{name}")
        assert importlib.util.find_spec("sageattention") is not None
        assert importlib.util.find_spec("sageattention.triton") is None
        assert not hasattr(sageattention, "triton")
        foveal.compat.alias("sageattention")
    """
    run_python(code, **with_real_package)


def test_nested_modules_and_the_checks_of_transformers_find_ours():
    code = """
        from importlib import metadata
        import foveal
        for name in ("xformers", "flash_attn"):
            foveal.compat.alias(name)
        import xformers.ops.fmha.attn_bias, flash_attn.bert_padding
        from xformers.ops.fmha.common import Inputs
        from foveal.compat.xformers import ops
        assert xformers.ops is ops and Inputs is ops.fmha.Inputs
        assert flash_attn.bert_padding.__name__ == "foveal.compat.flash_attn.bert_padding"
        assert metadata.packages_distributions()["flash_attn"] == ["flash_attn"]
        print(metadata.version("flash-attn"), flash_attn.__version__)
        print(metadata.version("xformers"), xformers.__version__)
    """
    assert run_python(code).split() == ["2.8.3", "2.8.3", "0.0.31", "0.0.31"]


def test_the_real_package_is_neither_shadowed_nor_replaced_once_imported(with_real_package):
    code = """
        import sys
        from importlib import metadata
        import foveal.compat.sageattention
        import sageattention
        assert not hasattr(sageattention, "sageattn")
        for name in ("sageattention", "sageattention.quant"):  # A failed import leaves the second.
            try:
                foveal.compat.alias("sageattention")
            except foveal.UnsupportedError as error:
                print("is already imported" in str(error))
            del sys.modules[name]
        print(metadata.version("sageattention"))
    """
    assert run_python(code, **with_real_package).split() == ["True", "True", "1.0.6"]


def test_a_host_that_has_already_looked_is_named():
    code = """
        import sys, types, warnings
        import foveal
        sys.modules["diffusers"] = types.ModuleType("diffusers")
        with warnings.catch_warnings(record=True) as caught:
            foveal.compat.alias("sageattention")
        from sageattention import sageattn
        (warning,) = caught
        print(warning.category.__name__, warning.filename, warning.message)
    """
    assert run_python(code).startswith("RuntimeWarning <string> alias: diffusers looked for")


@pytest.mark.parametrize("name", ["SageAttention", "sageattention.core", "fmha", None, []])
def test_an_unknown_name_is_refused(name):
    with refusal(foveal.InvalidArgumentError, f"no package {name!r}", "'sageattention'"):
        foveal.compat.alias(name)
