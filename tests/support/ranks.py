"""Real processes in one process group, which run a test's functions one after another."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist

from support.processes import TIMEOUT_SECONDS

# Forking from one process that has imported these takes far less time than starting each.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["foveal", "pytest"])


def _serve(pipe, backend, rendezvous, rank, size, seconds, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, rendezvous, timeout, size, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, size, backend="gloo", device="cpu", seconds=120):
        self.size, self.device, self._settings = size, device, (backend, seconds)
        self._processes = []

    def _start(self):
        backend, seconds = self._settings
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            own, theirs = CONTEXT.Pipe()
            setup = (backend, f"file://{self._folder.name}/store", rank, self.size, seconds)
            process = CONTEXT.Process(target=_serve, args=(theirs, *setup, dict(os.environ)))
            process.start()
            theirs.close()
            self._pipes.append(own)
            self._processes.append(process)

    def run(self, function, *arguments):
        """What it returns on each rank, or None where the process ended."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = []
        for rank, pipe in enumerate(self._pipes):
            try:
                done, result = pipe.recv() if pipe.poll(TIMEOUT_SECONDS) else (False, "it hangs")
            except EOFError:
                done, result = True, None
            if not done:
                self.close()  # The others may wait for it.
            assert done, f"on rank {rank}:\n{result}"
            results.append(result)
        return results

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []
