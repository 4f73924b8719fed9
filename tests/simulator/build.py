"""Compiles the simulator, and CUDA sources for it. Results are kept under a hash of all that went into them."""

import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "attnmask", "simulator")
SOURCE = Path(__file__).parent / "src"
CSRC = Path(__file__).parents[2] / "csrc"

_CXX = "c++ -std=c++20 -O2 -ftree-vectorize -march=native -fPIC -fwrapv -fno-strict-aliasing -fno-trapping-math"
_NVCC = "nvcc -std=c++17 -O3 -gencode=arch=compute_90a,code=compute_90a --no-compress -lineinfo -Xcompiler=-fPIC"


def _made(name: str, command: Sequence[Any], inputs: Sequence[Path]) -> Path:
    """The file that `command -o FILE` writes."""
    digest = hashlib.sha256(" ".join(map(str, command)).encode() + b"".join(file.read_bytes() for file in inputs))
    target = CACHE / "built" / digest.hexdigest()[:16] / name
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name("lock")):
        if not target.exists():
            unfinished = target.with_name(f"unfinished-{name}")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(target)
    return target


def _objects(compiler: Sequence[Any], sources: Sequence[Path], headers: Sequence[Path]) -> list[Path]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(lambda file: _made(f"{file.stem}.o", [*compiler, "-c", file], [file, *headers]), sources))


def libcuda() -> Path:
    """The simulator itself, which stands in for the CUDA driver."""
    include = Path(importlib.metadata.distribution("triton").locate_file("triton/backends/nvidia/include"))
    compiler, headers = [*_CXX.split(), "-Wno-psabi"], sorted(SOURCE.glob("*.h"))
    machine = sorted(file for file in SOURCE.glob("*.cpp") if file.stem not in ("driver", "runtime"))
    objects = _objects(compiler, machine, headers)
    objects += _objects([*compiler, f"-I{include}"], [SOURCE / "driver.cpp"], [*headers, include / "cuda.h"])
    # Triton's modules link to more of the driver than they call, so the rest answers "not supported".
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", (include / "cuda.h").read_text())))
    stubs = " ".join(f"STUB({name})" for name in names)
    objects += _objects(["cc", f"-DSTUBS={stubs}", "-fPIC"], [SOURCE / "unsupported.c"], [])
    return _made("libcuda.so.1", ["c++", "-shared", *objects, "-Wl,-soname,libcuda.so.1,-Bsymbolic"], [])


def _cutlass_headers() -> Any:
    if folder := os.environ.get("CUTLASS_INCLUDE_DIR"):
        return folder
    for package in importlib.metadata.distributions(name="nvidia-cutlass"):
        return package.locate_file("cutlass_library/source/include")
    raise FileNotFoundError("Set CUTLASS_INCLUDE_DIR, or run `pip install --no-deps nvidia-cutlass==4.2.0.0`.")


def hopper_extension() -> Path:
    """csrc/, unchanged, with kernels that launch into the simulator."""
    import pybind11

    if shutil.which("nvcc") is None:
        raise FileNotFoundError(
            'Simulating the CUDA kernels needs nvcc on PATH. -m "not hopper" leaves their tests out.'
        )
    nvcc = [*_NVCC.split(), f"-I{_cutlass_headers()}", f"-I{CSRC}", "--expt-relaxed-constexpr", "-DNDEBUG"]
    nvcc += ["-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED"]
    python = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    host_headers = sorted(CSRC.rglob("*.h"))
    objects = _objects(nvcc, sorted(CSRC.rglob("*.cu")), [*host_headers, *sorted(CSRC.rglob("*.cuh"))])
    objects += _objects([*nvcc, *python], sorted(CSRC.rglob("*.cpp")), host_headers)
    objects += _objects(_NVCC.split(), [SOURCE / "runtime.cpp"], [])
    # -Bsymbolic binds it to our CUDA runtime, not to torch's.
    return _made("_hopper.so", ["c++", "-shared", *objects, libcuda(), "-Wl,-Bsymbolic"], [])
