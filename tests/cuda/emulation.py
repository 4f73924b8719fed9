"""Compiles csrc/ for the CPU, with emulator/hardware in place of csrc/hardware."""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from attnmask.backends.cuda import runtime
from attnmask.core import dispatch

EMULATOR = Path(__file__).parent / "emulator"
CSRC = Path(__file__).parents[2] / "csrc"
COMPILER = [os.environ.get("CXX", "c++"), "-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]


def compile_with_emulator(sources, target, *flags):
    def compile_one(source):
        level = "-O3" if source.parent == EMULATOR else "-O1" if source.suffix == ".cu" else "-O0"
        result = target.with_name(f"{source.stem}.o")
        includes = [f"-I{EMULATOR}", f"-I{CSRC}", f"-I{sysconfig.get_path('include')}"]
        subprocess.run([*COMPILER, level, *includes, *flags, "-x", "c++", "-c", source, "-o", result], check=True)
        return result

    with ThreadPoolExecutor(2) as pool:
        objects = list(pool.map(compile_one, [*sources, *EMULATOR.glob("*.cpp")]))
    subprocess.run([*COMPILER, "-shared", *objects, "-o", target], check=True)


def build(cache: Path) -> Path:
    import pybind11

    files = sorted(file for folder in (CSRC, EMULATOR) for file in folder.rglob("*.*"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]
    target = cache / f"{digest}{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not target.exists():
        for stale in cache.glob(f"*{sysconfig.get_config_var('EXT_SUFFIX')}"):
            stale.unlink()
        compile_with_emulator([*CSRC.glob("launch/*.cu"), CSRC / "binding.cpp"], target, f"-I{pybind11.get_include()}")
    return target


class Emulator:
    def __init__(self, path: Path):
        spec = importlib.util.spec_from_file_location("_hopper", path)
        self.module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self.module)
        self.library = ctypes.CDLL(str(path))
        self.library.emulator_multiply_adds.restype = ctypes.c_int64

    def address(self, x):
        """Lets kernels touch x's storage."""
        if x is None:
            return 0
        storage = x.untyped_storage()
        self.library.emulator_allow(ctypes.c_size_t(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()))
        return x.data_ptr()

    def install(self, monkeypatch):
        """Makes backend="cuda" run CPU tensors."""
        self.library.emulator_forbid_all()
        monkeypatch.setattr(runtime, "extension", lambda: self.module)
        monkeypatch.setattr(runtime, "current_stream", lambda device: nullcontext(0))
        monkeypatch.setattr(runtime, "address", self.address)
        unavailable = dispatch.unavailable
        monkeypatch.setattr(dispatch, "unavailable", lambda name, at: None if name == "cuda" else unavailable(name, at))
