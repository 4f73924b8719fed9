"""Compiles, for any GPU and with none at hand, the kernels that a call would launch. TRITON_INTERPRET must be off."""

import contextlib
from unittest import mock

from attnmask.triton_kernels import launch
from tests.simulator import simulating


@contextlib.contextmanager
def compiling_for(gpu):
    """The Triton backend then takes CPU tensors, and compiles to PTX but runs nothing. Yields (launch, kernel)."""
    compiled = []

    def compile_only(self, at, device):
        compiled.append((self, self.compile(at, gpu.shared_bytes)))

    with simulating(gpu), mock.patch.object(launch.Launch, "__call__", compile_only):
        yield compiled
