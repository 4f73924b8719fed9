// Stands in for csrc/hardware/runtime.cuh. A launch returns when its kernel has ended.
#pragma once
#include <cstring>

#include "api.h"
#include "hardware/instructions.cuh"

namespace attnmask::hw {

inline void use_device(int) {}

inline void zero(Address memory, size_t bytes, Address) {
  emulator::check_global(reinterpret_cast<void*>(memory), bytes, 1);
  std::memset(reinterpret_cast<void*>(memory), 0, bytes);
}

template <class Params>
void launch(void (*kernel)(Params), int blocks, int threads, int shared_bytes, Address, Params params) {
  emulator::run_grid(blocks, threads, shared_bytes, [&] { kernel(params); });
}

inline TensorMap tensor_map(Address data, int element_bytes, const uint64_t (&sizes)[4], const uint64_t (&strides)[3],
                            const uint32_t (&box)[4]) {
  TensorMap map{data, element_bytes};
  std::copy_n(sizes, 4, map.sizes);
  std::copy_n(strides, 3, map.strides);
  std::copy_n(box, 4, map.box);
  emulator::check_tensor_map(map);
  return map;
}

}  // namespace attnmask::hw
