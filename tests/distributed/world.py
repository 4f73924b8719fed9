"""Ranks that start once and then run any number of test functions."""

import faulthandler
import multiprocessing
import os
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

_HANG_SECONDS = 600


class World:
    def __init__(self, size, backend, folders):
        self.size, self.backend, self.folders = size, backend, folders
        self.processes, self.pipes = [], []

    def run(self, function, *args):
        """Calls a module-level function on every rank, and fails the test if any of them raises."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((function, args))
        waiting = list(self.pipes)
        try:
            while waiting:
                ready = wait(waiting, _HANG_SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    waiting.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(f"rank {self.pipes.index(pipe)} of {self.size}:\n{failure}", pytrace=False)
        except BaseException:
            self.stop()  # the others may be left inside a collective
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch.distributed.fsdp", "torch.distributed.tensor.parallel", "torch._dynamo"])
        store = self.folders.mktemp("world") / "store"
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, self.backend, store, theirs)))
            self.processes[-1].start()


def _serve(rank, size, backend, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    faulthandler.enable()
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = timedelta(seconds=_HANG_SECONDS)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            function(*args)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
