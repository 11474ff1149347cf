"""Programs built against a released foveal.h keep working: the header may only gain things."""

import re
from pathlib import Path

TESTS = Path(__file__).parent


def declarations():
    """A line for each constant, function and typedef, and for each field with its place."""
    text = (TESTS.parent / "include/foveal/foveal.h").read_text("utf-8")
    text = " ".join(re.sub(r"//.*|^#.*", "", text, flags=re.MULTILINE).split())
    lines = re.findall(r"FOVEAL_\w+ = \d+|typedef [\w ]+;", text)
    lines += [x.replace("( ", "(") for x in re.findall(r"FOVEAL_API ([^;]+)", text)]
    for name, body in re.findall(r"struct (\w+) {(.*?)}", text):
        fields = []
        for declaration in body.split(";")[:-1]:
            kind, names = re.fullmatch(r" ((?:const )?\w+)(.*)", declaration).groups()
            fields += [f"{kind} {''.join(x.split())}" for x in names.split(",")]
        lines += [f"{name} {place}: {field}" for place, field in enumerate(fields)]
    return lines


def test_all_that_the_first_release_declared_is_unchanged():
    released = (TESTS / "data/c_header_0.1.txt").read_text("utf-8").splitlines()
    assert set(released) - set(declarations()) == set()
