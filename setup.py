"""Adds the Hopper kernels to the package where they can be compiled. docs/cuda.md lists the settings."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

OLDEST_CUDA = (12, 8)
NVCC = shutil.which(os.environ.get("CUDACXX", "nvcc"))
CUTLASS = os.environ.get("CUTLASS_INCLUDE_DIR")
WANTED = os.environ.get("ATTNMASK_CUDA") or "auto"
STRICT = os.environ.get("ATTNMASK_STRICT") == "1"
REQUIRED = WANTED == "1" or STRICT


def obstacle() -> str | None:
    if WANTED == "0":
        return "ATTNMASK_CUDA is 0"
    if sys.platform != "linux":
        return "they need Linux"
    if NVCC is None:
        return "nvcc is not on PATH"
    release = re.search(r"release (\d+)\.(\d+)", subprocess.getoutput(f"'{NVCC}' --version"))
    if release is None or tuple(map(int, release.groups())) < OLDEST_CUDA:
        return "they need CUDA {}.{} or later".format(*OLDEST_CUDA)
    return None


class BuildWithCMake(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        cutlass = CUTLASS or importlib.metadata.distribution("nvidia-cutlass").locate_file(
            "cutlass_library/source/include"
        )
        settings = {
            "ATTNMASK_STRICT": STRICT,
            "CMAKE_CUDA_COMPILER": NVCC,
            "CMAKE_INSTALL_PREFIX": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "CUTLASS_INCLUDE_DIR": cutlass,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        # The cache would remember the tools of an earlier isolated build, which are gone.
        configure = ["--fresh", "-G", "Ninja", "-S", ".", "-B", self.build_temp]
        configure += [f"-D{name}={value}" for name, value in settings.items()]
        for arguments in configure, ["--build", self.build_temp], ["--install", self.build_temp, "--strip"]:
            if subprocess.run(["cmake", *arguments]).returncode:
                raise CompileError("the CUDA kernels did not build; ATTNMASK_CUDA=0 installs attnmask without them")


if WANTED not in ("auto", "0", "1"):
    sys.exit(f"ATTNMASK_CUDA must be 0, 1 or auto, got {WANTED!r}.")
if (reason := obstacle()) is None:
    setup(
        # Triton serves every call, so a toolchain that fails need not fail the install.
        ext_modules=[Extension("attnmask.backends.cuda._hopper", sources=[], optional=not REQUIRED)],
        cmdclass={"build_ext": BuildWithCMake},
        setup_requires=["cmake>=3.24", "ninja", "pybind11>=2.13", *([] if CUTLASS else ["nvidia-cutlass==4.2.0.0"])],
    )
elif REQUIRED:
    sys.exit(f"The CUDA kernels were asked for, but cannot be built: {reason}.")
else:
    print(f"Building attnmask without its CUDA kernels: {reason}.")
    setup()
