"""Imports and includes run one way, and the source avoids what a compiler mistranslates."""

import ast
import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]

# Each folder of src/, and those that it may include. All may include the public headers.
BELOW = {
    "common": [],
    "core": ["common"],
    "cpu": ["common", "core"],
    "cuda/device": ["common"],
    "cuda/runtime": ["core"],
    "cuda/ops": ["common", "core", "cuda/device", "cuda/runtime"],
    "api": ["common", "core", "cpu", "cuda/ops", "cuda/runtime"],
    "c": ["common", "core"],
}


def test_each_folder_includes_only_those_below_it():
    for path in (ROOT / "src").rglob("*.[ch]*"):
        name = path.relative_to(ROOT / "src").as_posix()
        [own] = [folder for folder in BELOW if name.startswith(f"{folder}/")]
        allowed = tuple(f"{folder}/" for folder in ("foveal", own, *BELOW[own]))
        for header in re.findall(r'^#include "(.*)"', path.read_text("utf-8"), re.MULTILINE):
            assert header.startswith(allowed), f"{name} includes {header}"


def imported_by(node):
    """The names that it may import at run time."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child)


def test_no_python_modules_import_each_other():
    trees = {
        ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
            ".__init__"
        ): ast.parse(path.read_text("utf-8"))
        for path in (ROOT / "python/foveal").rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imported_by(tree)}
        for module, tree in trees.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises on a cycle.
    assert order.index("foveal._direct") < order.index("foveal._attention") < order.index("foveal")


def test_no_function_merges_into_its_callers_dictionary_by_operator():
    """Under `torch.compile` in PyTorch 2.8 the caller would not see it. `update` works."""
    for path in (ROOT / "python/foveal").rglob("*.py"):
        for function in ast.walk(ast.parse(path.read_text("utf-8"))):
            if not isinstance(function, ast.FunctionDef):
                continue
            parameters = {x.arg for x in function.args.args + function.args.kwonlyargs}
            for node in ast.walk(function):
                if isinstance(node, ast.AugAssign) and isinstance(node.op, ast.BitOr):
                    assert ast.unparse(node.target) not in parameters, f"{path}:{node.lineno}"
