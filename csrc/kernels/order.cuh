// Sorts the tiles of each plan row by the length of their ranges, longest first. One block takes one row.
#pragma once
#include "parts/plan.cuh"

namespace attnmask {

constexpr int kOrderThreads = 256, kLengthClasses = kWarp;

struct OrderParams {
  PlanView plan;
  int *order, *ticket;
  int tiles, tile_tokens;
};

struct ClassCounts {
  int tiles[kLengthClasses], next_rank[kLengthClasses];
};

// A counting sort over classes of lengths, two to each power of two. It also clears the ticket.
static __global__ __launch_bounds__(kOrderThreads) void attnmask_order_tiles(const __grid_constant__ OrderParams p) {
  ClassCounts& counts = hw::shared_memory<ClassCounts>();
  const int row = hw::block_index(), thread = hw::thread_index();
  const int* intervals = p.plan.intervals(row);
  // A tile's two ends stand for all of it; a poor estimate costs only time.
  auto class_of = [&](int tile) {
    const int first = tile * p.tile_tokens, last = min(first + p.tile_tokens, p.plan.own_length) - 1;
    const Span range = Span::none().hull(p.plan.whole_span(intervals, first)).hull(p.plan.whole_span(intervals, last));
    auto half_octave = [](int length) { return __float_as_int(float(length)) >> 22; };
    return min(half_octave(p.plan.other_length) - half_octave(range.empty() ? 0 : range.length()), kLengthClasses - 1);
  };

  if (row == 0 && thread == 0) hw::write(p.ticket, 0);
  if (thread < kLengthClasses) counts.tiles[thread] = 0;
  hw::sync_block();
  for (int tile = thread; tile < p.tiles; tile += kOrderThreads) hw::fetch_add(counts.tiles + class_of(tile), 1);
  hw::sync_block();
  if (thread < kLengthClasses) {
    int longer = 0;
    for (int other = 0; other < thread; ++other) longer += counts.tiles[other];
    counts.next_rank[thread] = longer;
  }
  hw::sync_block();
  for (int tile = thread; tile < p.tiles; tile += kOrderThreads)
    hw::write(p.order + int64_t(row) * p.tiles + hw::fetch_add(counts.next_rank + class_of(tile), 1), tile);
}

}  // namespace attnmask
