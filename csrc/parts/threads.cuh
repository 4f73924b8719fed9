// Who a thread is. A block is `Groups` consumer warpgroups, which do the arithmetic, and then one producer warp.
#pragma once
#include "hardware/instructions.cuh"

namespace attnmask {

constexpr int kWarp = 32, kWarpgroup = 128;
constexpr int kPartRows = 64;  // the rows of one wgmma; a tile is one to three such parts

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE int lane() { return hw::thread_index() % kWarp; }
DEVICE int thread_in_group() { return hw::thread_index() % kWarpgroup; }

// Tells the compiler that a value is the same in all lanes. It then keeps descriptors, and all else that follows
// from the value, in the warp's uniform registers. It forgets where two paths through a tile join.
DEVICE int uniform(int x) { return hw::shuffle(x, 0); }

template <class... Counters>
DEVICE void keep_uniform(Counters&... counters) { ((counters = uniform(counters)), ...); }

// A thread holds parts of two rows of an accumulator: element `e` lies in `row(row_of(e))` and `column(e)`.
DEVICE constexpr int row_of(int e) { return e / 2 % 2; }

struct Fragment {
  int thread = thread_in_group();

  DEVICE int row(int r) const { return thread / kWarp * 16 + thread % kWarp / 4 + 8 * r; }
  DEVICE int column(int e) const { return thread % 4 * 2 + e / 4 * 8 + e % 2; }
};

// Over the four lanes that share a row.
DEVICE float quad_max(float x) {
  x = fmaxf(x, hw::shuffle_xor(x, 1));
  return fmaxf(x, hw::shuffle_xor(x, 2));
}

// The same for both of a thread's rows at once, of which it gets the result for `r`: neighbours must choose otherwise.
template <class Join>
DEVICE float quad_join(const float (&x)[2], bool r, Join join) {
  const float half = join(r ? x[1] : x[0], hw::shuffle_xor(r ? x[0] : x[1], 1));
  return join(half, hw::shuffle_xor(half, 2));
}

// Named barriers: 0 is `sync_block`'s, and the last two are followed by one per warpgroup.
enum Barrier { kAllConsumers = 1, kOwnGroup = 2, kPingPong = 5 };

DEVICE void sync_group(int group) { hw::barrier_sync(kOwnGroup + group, kWarpgroup); }

// Hands a warpgroup's stores to shared memory over to the tensor cores and TMA.
DEVICE void publish_stores(int group) {
  hw::fence_async();
  sync_group(group);
}

// Registers move only between whole warpgroups, so beside several consumers the producer has three idle warps.
constexpr int block_threads(int groups) { return groups * kWarpgroup + (groups > 1 ? kWarpgroup : kWarp); }

template <int Groups, class Producer, class Consumer>
DEVICE void specialize(Producer producer, Consumer consumer) {
  static_assert(Groups <= 3);
  const int group = uniform(hw::thread_index() / kWarpgroup);
  if (group == Groups) {
    if constexpr (Groups > 1) hw::shrink_registers<Groups == 2 ? 40 : 32>();
    if (uniform(thread_in_group() / kWarp) == 0) producer();
  } else {
    if constexpr (Groups > 1) hw::grow_registers<Groups == 2 ? 232 : 160>();
    consumer(group);
  }
}

}  // namespace attnmask
