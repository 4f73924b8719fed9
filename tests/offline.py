"""Compiles, for any card and with no GPU, the kernels that a call would launch. TRITON_INTERPRET must be off."""

import contextlib
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnmask.core import gpu
from attnmask.triton_kernels import launch
from tests.simulator.driver import GPUS, SimulatedDriver

CARDS = {card.capability: card for card in GPUS.values()} | {86: gpu.GPU(86, 99 * 1024, 84, 6 * 2**20)}


class StandInDriver(NamedTuple):
    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling_for(capability):
    """The Triton backend then takes CPU tensors and compiles instead of running. Yields (launch, kernel) pairs."""
    card, compiled = CARDS[capability], []
    triton.runtime.driver.set_active(StandInDriver(capability))
    with (
        gpu.using(SimulatedDriver(card)),
        mock.patch.object(
            launch.Launch, "__call__", lambda self, at, _: compiled.append((self, self.compile(at, card.shared_bytes)))
        ),
    ):
        yield compiled
