"""Every GPU program compiles cleanly. NVRTC needs no GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal import _core

pytestmark = pytest.mark.usefixtures("nvrtc")

LOCAL_MEMORY = re.compile(r"(\d+) bytes (?:stack frame|spill stores|spill loads)")
# The assembler's notes that it serialised wgmma instructions or ignored a register budget.
LOST_PERFORMANCE = re.compile(r"\bC75\d\d\b")


def faults_in(log):
    sizes = LOCAL_MEMORY.findall(log)
    if not sizes:
        return ["the assembler's report is missing"]
    return [
        line
        for line in log.splitlines()
        if LOST_PERFORMANCE.search(line) or any(map(int, LOCAL_MEMORY.findall(line)))
    ]


def test_no_program_spills_or_serialises():
    programs = _core.programs()
    assert programs
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        logs = pool.map(lambda program: program.compiler_log(), programs)
    faulty = [
        "\n".join([program.source, *faults])
        for program, log in zip(programs, logs, strict=True)
        if (faults := faults_in(log))
    ]
    assert not faulty, "\n\n".join(faulty)
