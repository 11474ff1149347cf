"""Every GPU program compiles cleanly. NVRTC needs no GPU."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from foveal import _core

pytestmark = pytest.mark.usefixtures("nvrtc")

LOCAL_MEMORY = re.compile(r"(\d+) bytes (?:stack frame|spill stores|spill loads)")
STATIC_SHARED = re.compile(r"(\d+) bytes smem")
# The assembler's notes that it serialised wgmma instructions or ignored a register budget.
LOST_PERFORMANCE = re.compile(r"\bC75\d\d\b")


def faults_in(program, gpu):
    log = program.compiler_log()
    if not LOCAL_MEMORY.search(log):
        return ["the assembler's report is missing"]
    faults = [
        line
        for line in log.splitlines()
        if LOST_PERFORMANCE.search(line) or any(map(int, LOCAL_MEMORY.findall(line)))
    ]
    shared_bytes = program.shared_bytes + max(map(int, STATIC_SHARED.findall(log)), default=0)
    if shared_bytes > gpu.shared_memory_bytes:
        faults.append(f"needs {shared_bytes} bytes of shared memory")
    return faults


@pytest.mark.parametrize(
    ("sm", "shared_kibibytes"),
    [(75, 64), (80, 163), (86, 99), (89, 99), (90, 227), (100, 227), (120, 99)],
)
def test_no_program_spills_serialises_or_outgrows_its_card(sm, shared_kibibytes):
    """Each entry point names its threads, so the assembler keeps to the card's registers."""
    gpu = _core.described_gpu(sm)
    assert gpu.shared_memory_bytes == shared_kibibytes << 10
    programs = _core.programs(gpu)
    assert {program.target.rstrip("a") for program in programs} == {f"sm_{sm}"}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(lambda program: faults_in(program, gpu), programs)
    faulty = [
        "\n".join([program.source, *faults])
        for program, faults in zip(programs, found, strict=True)
        if faults
    ]
    assert not faulty, "\n\n".join(faulty)
