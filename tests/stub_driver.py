"""Runs the real launch path, down to `cuLaunchKernelEx`, against a stub of the CUDA driver that records its arguments.

The interpreter never takes that path. Run as `python -m tests.stub_driver FOLDER`, with TRITON_INTERPRET unset.
"""

import contextlib
import ctypes
import os
import re
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from attnmask import RelativeBias, attention
from attnmask.core import dispatch
from attnmask.triton_kernels import launch, planner

STREAM = 0x5712
STUB = """
#include <string.h>
int wanted, sizes[256];
unsigned grid[3];
unsigned long long stream, arguments[256];
int cuCtxGetCurrent(void** context) { *context = (void*)1; return 0; }
int cuModuleLoadData(void** module, void* image) { *module = (void*)1; return 0; }
int cuModuleGetFunction(void** function, void* module, char* name) { *function = (void*)1; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { *value = 227 * 1024; return 0; }
int cuFuncGetAttribute(int* value, int which, void* function) { *value = 1024; return 0; }
int cuLaunchKernelEx(char* config, void* function, void** given, void** extra) {
  memcpy(grid, config, sizeof grid), memcpy(&stream, config + 32, 8);
  for (int i = 0; i < wanted; ++i) arguments[i] = 0, memcpy(arguments + i, given[i], sizes[i]);
  return 0;
}
"""


def load_stub(folder):
    header = (Path(triton.__file__).parent / "backends/nvidia/include/cuda.h").read_text()
    others = set(re.findall(r"\bcu[A-Z]\w+", header)) - set(re.findall(r"\bcu[A-Z]\w+", STUB))
    library = Path(folder, "libcuda.so.1")
    source = STUB + "".join(f"int {name}() {{ return 0; }}\n" for name in others)
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    Path(folder, "libcuda.so").symlink_to(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    return ctypes.CDLL(library)


@contextlib.contextmanager
def launching_into_the_stub():
    """Within it, CPU tensors take the GPU's path."""
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: STREAM
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(torch.cuda, "current_device", lambda: None),
        mock.patch.object(dispatch, "unavailable", lambda backend, device: None),
        mock.patch.object(dispatch, "planner", lambda device: planner),
    ):
        yield


def run_time_values(tree):
    if isinstance(tree, tuple):
        return [value for branch in tree for value in run_time_values(branch)]
    if isinstance(tree, torch.Tensor):
        return [tree.data_ptr()]
    if isinstance(tree, float):
        return list(struct.unpack("I", struct.pack("f", tree)))
    return [tree] if isinstance(tree, int) else []


def main(folder):
    stub, real_launch, names = load_stub(folder), launch.Launch.__call__, []

    def checked_launch(self, at, device):
        kernel, values = self.compile(at, launch.card(device).shared_bytes), run_time_values((at, self.layout))
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+) .*_param_", kernel.asm["ptx"])]
        assert len(sizes) == len(values) + 2, "Triton adds two pointers to scratch memory"
        ctypes.c_int.in_dll(stub, "wanted").value = len(sizes)
        (ctypes.c_int * len(sizes)).in_dll(stub, "sizes")[:] = sizes
        real_launch(self, at, device)
        passed = (ctypes.c_uint64 * len(values)).in_dll(stub, "arguments")[:]
        assert passed == [value % 256**size for value, size in zip(values, sizes, strict=False)]
        assert all(abs(value) < 256**size for value, size in zip(values, sizes, strict=False))
        assert tuple((ctypes.c_uint * 3).in_dll(stub, "grid")) == self.grid
        assert ctypes.c_uint64.in_dll(stub, "stream").value == STREAM
        names.append(kernel.name)

    with launching_into_the_stub(), mock.patch.object(launch.Launch, "__call__", checked_launch):
        for length in (4097, 4097, 5000):
            q, k = torch.empty(1, 2, 1, 16).half(), torch.empty(1, 1, length, 16).half()
            rules = {"segment_ids": torch.zeros(1, length).long(), "pad_id": -(2**40), "causal": True}
            attention(q, k, k, bias=RelativeBias.alibi(2, 1, length), backend="triton", **rules)
    assert names == ["record_groups", "plan_tokens", "attend", "merge_splits"] * 3


if __name__ == "__main__":
    main(sys.argv[1])
