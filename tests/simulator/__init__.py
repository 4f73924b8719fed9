"""Runs compiled GPU kernels on the CPU, from their PTX. docs/development.md says what that shows and what it cannot."""

from tests.simulator.driver import GPUS, launches, simulating

__all__ = ["GPUS", "launches", "simulating"]
