"""Asks ptxas what it makes of a kernel, which the simulator cannot see."""

import contextlib
import ctypes
import hashlib
import io
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia.compiler import CUDABackend

from tests.simulator.build import CACHE


def assembled(launch: dict[str, Any]) -> dict[str, Any]:
    return report(ctypes.string_at(launch["module"]).decode(), launch["kernel"])


def report(ptx: str, name: str) -> dict[str, Any]:
    """A kernel's registers, its spills in all and within its main loop, and whether its wgmma lost their overlap."""
    kept = CACHE / "reports" / f"{hashlib.sha256((triton.__version__ + name + ptx).encode()).hexdigest()[:16]}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernel.cubin")
            log = _as_triton_does(ptx, cubin) if "LLVM NVPTX" in ptx[:99] else _as_nvcc_does(ptx, name, cubin)
            sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
        registers, spilled = (int(re.findall(rf"(\d+) {what}", log)[0]) for what in ("registers", "bytes spill loads"))
        found = {"registers": registers, "spilled_bytes": spilled, "serialised": "are serialized" in log}
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(found | {"spills_in_main_loop": _spills_in_main_loop(sass)}))
    return json.loads(kept.read_text())


def _spills_in_main_loop(sass: str) -> int:
    """Local loads and stores in the first loop that multiplies. A later one serves the rare, tested blocks."""
    labels = {label[1]: label.start() for label in re.finditer(r"^(\.L_x_\d+):", sass, re.MULTILINE)}
    body = sass.rfind(" EXIT")  # what follows are divergent paths, which jump back without being loops
    loops = [(labels[jump[1]], jump.end()) for jump in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", sass[:body])]
    multiplying = [(start, -end) for start, end in loops if re.search(r"\b\w+MMA\b", sass[start:end])]
    start, minus_end = min(multiplying, default=(0, 0))
    return len(re.findall(r"\b(LDL|STL)\b", sass[start:-minus_end]))


def _as_triton_does(ptx: str, cubin: Path) -> str:
    """Its choice of ptxas and of flags changes the spills."""
    backend = CUDABackend(triton.runtime.driver.active.get_current_target())
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as printed:
        triton.knobs.nvidia.dump_ptxas_log = True
        options = backend.parse_options({"enable_fp_fusion": True})
        cubin.write_bytes(backend.assemble(ptx, {}, options, backend.target.arch))
    return printed.getvalue()


def _as_nvcc_does(ptx: str, name: str, cubin: Path) -> str:
    cubin.with_suffix(".ptx").write_text(ptx)
    command = ["ptxas", "-v", "-arch", "sm_90a", "-e", name, cubin.with_suffix(".ptx"), "-o", cubin]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr
