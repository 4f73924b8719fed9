"""Compiles, for any card and with no GPU, the kernels that a call would launch. TRITON_INTERPRET must be off."""

import contextlib
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnmask.core import dispatch
from attnmask.triton_kernels import backward_pass, forward_pass, launch, planner

CARDS = {
    80: launch.Card(80, 163 * 1024, 108),
    86: launch.Card(86, 99 * 1024, 84),
    90: launch.Card(90, 227 * 1024, 132),
    100: launch.Card(100, 227 * 1024, 148),
}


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
        mock.patch.object(launch, "_prepared", {}),
        mock.patch.object(forward_pass, "card", lambda device: card),
        mock.patch.object(backward_pass, "card", lambda device: card),
        mock.patch.object(dispatch, "unavailable", lambda backend, device: None),
        mock.patch.object(dispatch, "planner", lambda device: planner),
        mock.patch.object(
            launch.Launch, "__call__", lambda self, at, _: compiled.append((self, self.compile(at, card.shared_bytes)))
        ),
    ):
        yield compiled
