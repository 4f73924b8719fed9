// What the three tiled kernels have in common. A Block is the layout of shared memory, with the code that uses it.
#pragma once
#include "parts/feed.cuh"
#include "parts/statistics.cuh"

namespace attnmask {

template <class Block, class S, class Params>
DEVICE void run_block(const Params& p) {
  static_assert((sizeof(Block) + 1024) * S::kBlocksPerSm <= 228 * 1024, "an SM's shared memory; a block adds 1 KiB");
  Block& block = hw::shared_memory<Block>();
  if (hw::thread_index() == 0) {
    block.init();
    block.tile_pipeline.init(S::kGroups);
    block.feed.tiles.init(S::kGroups);
    hw::fence_mbarrier_init();
  }
  hw::sync_block();
  specialize<S::kGroups>([&] { block.produce(p); }, [&](int group) { block.consume(p, group); });
}

// Calls `visit(n, tile, has_steps)` for each tile that the producer sends. It leaves the tile's results on their way out.
template <class Block, class Visit>
DEVICE void consume_tiles(Block& block, Visit visit) {
  for (unsigned n = 0;; ++n) {
    keep_uniform(n);
    const auto& tile = block.feed.tiles.receive(n);
    const int state = uniform(tile.state);
    if (state == kStop) break;
    block.tile_pipeline.wait(n);
    visit(n, tile, state == kHasSteps);
    block.feed.tiles.release(n);
    block.tile_pipeline.tile_done(n);
  }
  hw::tma_wait_stores();
}

}  // namespace attnmask
