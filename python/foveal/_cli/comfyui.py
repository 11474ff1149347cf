"""Install foveal's node into ComfyUI. Run this with the Python that runs ComfyUI."""

from __future__ import annotations

import argparse
from pathlib import Path

from foveal._cli.arguments import CommandError

_FILE = "foveal_node.py"
_HEADING = "# Written by `foveal comfyui`."
_TEXT = f"""{_HEADING} Delete this file to remove the node.
from foveal.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", type=Path, default=Path(), help="ComfyUI's; default: the current one"
    )


def run(options: argparse.Namespace) -> None:
    folder = options.folder.resolve()
    places = [folder / "custom_nodes", folder / "ComfyUI" / "custom_nodes"]
    found = [folder] if folder.name == "custom_nodes" else places
    nodes = next((x for x in found if x.is_dir()), None)
    if nodes is None:
        raise CommandError(f"{folder} has no custom_nodes. Pass the folder of ComfyUI.")
    file = nodes / _FILE
    if file.exists() and not file.read_bytes().startswith(_HEADING.encode()):
        raise CommandError(f"{file} is not foveal's. Rename it.")
    file.write_text(_TEXT, encoding="utf-8")
    print(f'Wrote {file}. Restart ComfyUI, and put "foveal attention" after the model loader.')
