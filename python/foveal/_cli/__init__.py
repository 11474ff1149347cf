"""The `foveal` command. Optional packages are imported only by the code that needs them."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import foveal
from foveal._cli import audit, bench, comfyui, demo, info, precompile, support


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="foveal", description=foveal.__doc__)
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {
        "info": info,
        "support": support,
        "bench": bench,
        "demo": demo,
        "audit": audit,
        "comfyui": comfyui,
        "precompile": precompile,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (foveal.FovealError, OSError) as error:
        print(f"foveal {options.command}: {error}", file=sys.stderr)
        return 1
    return 0
