// The entry point of the three tiled kernels. A Block is the layout of shared memory, with the code that uses it.
#pragma once
#include "parts/threads.cuh"

namespace attnmask {

template <class Block, class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksPerSm) void tiled_kernel(
    const __grid_constant__ typename Block::Params p) {
  static_assert((sizeof(Block) + 1024) * S::kBlocksPerSm <= 228 * 1024, "an SM's shared memory; a block adds 1 KiB");
  Block& block = hw::shared_memory<Block>();
  if (hw::thread_index() == 0) {
    block.init();
    hw::fence_mbarrier_init();
  }
  hw::sync_block();
  specialize<S::kGroups>([&] { block.produce(p); }, [&](int group) { block.consume(p, group); });
}

}  // namespace attnmask
