// Every call to the CUDA runtime and driver. None waits for the device, and all can be captured in a graph.
#pragma once
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "api.h"
#include "hardware/instructions.cuh"

namespace attnmask::hw {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("attnmask could not ") + action + ": " + cudaGetErrorString(status));
}

// Also binds the device's context to this thread, which autograd's threads may not have done yet.
inline void use_device(int device) { check(cudaSetDevice(device), "select the device"); }

inline void zero(Address memory, size_t bytes, Address stream) {
  check(cudaMemsetAsync(reinterpret_cast<void*>(memory), 0, bytes, reinterpret_cast<cudaStream_t>(stream)),
        "clear a counter");
}

template <class Params>
void launch(void (*kernel)(Params), int blocks, int threads, int shared_bytes, Address stream, Params params) {
  const void* entry = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > 48 * 1024)
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserve shared memory");
  void* arguments[] = {&params};
  check(cudaLaunchKernel(entry, blocks, threads, arguments, shared_bytes, reinterpret_cast<cudaStream_t>(stream)),
        "launch a kernel");
}

// A map with the 128-byte swizzle over 16-bit or fp32 elements. Axes go innermost first; strides count bytes.
inline TensorMap tensor_map(Address data, int element_bytes, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                            const uint32_t (&box)[4]) {
  static const auto encode = [] {  // looked up, not linked, so that the module imports without a driver
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault),
          "reach the driver");
    if (!found) throw std::runtime_error("attnmask needs a driver for CUDA 12 or later");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(found);
  }();
  const uint32_t element_strides[] = {1, 1, 1, 1};
  // 16-bit elements are only ever copied, so one type serves both formats.
  const auto type = element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  TensorMap map;
  if (const CUresult status = encode(&map, type, 4, reinterpret_cast<void*>(data), sizes, strides, box,
                                     element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE))
    throw std::runtime_error("attnmask could not describe a tensor to TMA: driver error " +
                             std::to_string(status));

  // Drivers up to 13.1 set a bit that is wrong for a tensor under 128 KiB. CUTLASS and Triton clear it too.
  static const bool needs_repair = [] {
    int version = 0;
    check(cudaDriverGetVersion(&version), "reach the driver");
    return version <= 13010;
  }();
  uint64_t last_byte = (sizes[0] - 1) * element_bytes;
  for (int axis = 1; axis < 4; ++axis) last_byte += (sizes[axis] - 1) * strides[axis - 1];
  if (needs_repair && last_byte + 1 < 128 * 1024) map.opaque[1] &= ~(uint64_t(1) << 21);
  return map;
}

}  // namespace attnmask::hw
