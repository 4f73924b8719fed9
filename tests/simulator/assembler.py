"""Asks ptxas what it makes of a kernel, which the simulator cannot see."""

import contextlib
import ctypes
import hashlib
import io
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDABackend

from tests.simulator.build import CACHE


def assembled(launch: dict[str, Any]) -> dict[str, Any]:
    """The registers and the spills of a launch's kernel, and whether its wgmma lost their overlap."""
    ptx, name = ctypes.string_at(launch["module"]).decode(), launch["kernel"]
    report = CACHE / "reports" / hashlib.sha256((triton.__version__ + name + ptx).encode()).hexdigest()[:16]
    if not report.exists():
        report.parent.mkdir(exist_ok=True)
        report.write_text(_triton_report(ptx) if "LLVM NVPTX" in ptx[:99] else _nvcc_report(ptx, name))
    text = report.read_text()
    registers, spilled = (int(re.findall(rf"(\d+) {what}", text)[0]) for what in ("registers", "bytes spill loads"))
    return {"registers": registers, "spilled_bytes": spilled, "serialised": "are serialized" in text}


def _triton_report(ptx: str) -> str:
    """Through Triton, whose choice of ptxas and of its flags changes the spills."""
    backend = CUDABackend(triton.runtime.driver.active.get_current_target())
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        backend.assemble(ptx, {}, backend.parse_options({"enable_fp_fusion": True}), backend.target.arch)
    return printed.getvalue()


def _nvcc_report(ptx: str, name: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-v", "-arch", "sm_90a", "-e", name, "kernel.ptx"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
