"""Lets the import system find a compat package under the name of the one that it replaces."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from foveal._errors import InvalidArgumentError, UnsupportedError

_HOME = "foveal.compat"


@dataclasses.dataclass(frozen=True)
class _Package:
    version: str
    """The release whose interface ours has. It has no local part, which some hosts cannot parse."""
    hosts: tuple[str, ...]
    """Modules that look for the package only once, when they are imported."""


# Ours is the module of the same name in _HOME.
_PACKAGES = {
    "sageattention": _Package("2.2.0", hosts=("diffusers", "comfy.ldm.modules.attention")),
    "flash_attn": _Package("2.8.3", hosts=("diffusers", "comfy.ldm.modules.attention")),
    "xformers": _Package("0.0.31", hosts=("diffusers", "comfy.model_management")),
}


def alias(name: str) -> None:
    """Makes `import <name>`, and checks of its version, find `foveal.compat.<name>`.

    It holds for the rest of this process, also where the real package is installed, and writes
    nothing to disk. Call it before importing whatever uses the package. A second call does nothing.

    Raises:
        InvalidArgumentError: foveal replaces no package of that name.
        UnsupportedError: The real package has been imported already.

    Warns:
        RuntimeWarning: A library that looks for the package only once has been imported already.
    """
    if not isinstance(name, str) or name not in _PACKAGES:
        raise InvalidArgumentError(
            f"alias: foveal replaces no package {name!r}. Pass one of {list(_PACKAGES)}."
        )
    if any(isinstance(finder, _Finder) and finder.name == name for finder in sys.meta_path):
        return
    # A failed import of the real package can leave submodules behind, so those count too.
    for loaded, module in sys.modules.copy().items():
        if loaded.partition(".")[0] == name and not _is_ours(module, loaded):
            raise UnsupportedError(
                f"alias: {loaded} is already imported, as {module!r}, and its users would keep it. "
                f"Call foveal.compat.alias({name!r}) before anything imports {name}."
            )
    for host in _PACKAGES[name].hosts:
        if host in sys.modules:
            warnings.warn(
                f"alias: {host} looked for {name} when it was imported, and will not look again. "
                f"Call foveal.compat.alias({name!r}) before importing {host}.",
                RuntimeWarning,
                stacklevel=2,
            )
    sys.meta_path.insert(0, _Finder(name))


def _is_ours(module: object, name: str) -> bool:
    return getattr(module, "__name__", None) == f"{_HOME}.{name}"


class _Finder(importlib.metadata.DistributionFinder, Loader):
    def __init__(self, name: str) -> None:
        self.name = name

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != self.name:
            return None
        ours = importlib.util.find_spec(f"{_HOME}.{fullname}")
        if ours is None:
            return None
        spec = ModuleSpec(fullname, self, origin=ours.origin)
        spec.submodule_search_locations = ours.submodule_search_locations
        return spec

    def exec_module(self, module: ModuleType) -> None:
        # An import returns what it then finds in sys.modules, so both names give one module.
        sys.modules[module.__name__] = importlib.import_module(f"{_HOME}.{module.__name__}")

    def find_distributions(
        self, context: importlib.metadata.DistributionFinder.Context | None = None
    ) -> Iterator[importlib.metadata.Distribution]:
        context = context or self.Context()
        wanted = re.sub(r"[-_.]+", "_", context.name or self.name).lower()
        # A search of some other folders asks what is on disk there.
        if wanted == self.name and context.path == sys.path:
            yield _Distribution(self.name)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {_PACKAGES[name].version}\n"
            f"Summary: An alias of {_HOME}.{name}\n",
            "top_level.txt": f"{name}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
