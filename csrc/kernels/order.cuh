// Ranks the tiles of each plan row, longest first. One block takes one row.
#pragma once
#include "api.h"
#include "parts/plan.cuh"

namespace attnmask {

constexpr int kOrderThreads = 512;

struct OrderParams {
  PlanView plan;
  int* order;
  int tiles, tile_tokens;
};

struct TileCosts {
  int of[kMaxSortedTiles];
};

static __global__ __launch_bounds__(kOrderThreads) void order_kernel(const __grid_constant__ OrderParams p) {
  TileCosts& costs = hw::shared_memory<TileCosts>();
  const int row = hw::block_index();
  // A tile's two ends stand for all of it; a poor estimate costs only time.
  for (int tile = hw::thread_index(); tile < p.tiles; tile += kOrderThreads) {
    const int first = tile * p.tile_tokens, last = min(first + p.tile_tokens, p.plan.own_length) - 1;
    costs.of[tile] = max(Span::none().hull(p.plan.span(row, first)).hull(p.plan.span(row, last)).length(), 0);
  }
  hw::sync_block();
  for (int tile = hw::thread_index(); tile < p.tiles; tile += kOrderThreads) {
    const int cost = costs.of[tile];
    int rank = 0;
    for (int other = 0; other < p.tiles; ++other) rank += costs.of[other] + (other < tile) > cost;
    hw::write(p.order + int64_t(row) * p.tiles + rank, tile);
  }
}

}  // namespace attnmask
