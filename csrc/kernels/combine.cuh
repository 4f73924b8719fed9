// Combines the partial results of a forward pass whose keys were split among blocks.
#pragma once
#include <cfloat>

#include "parts/residual.cuh"
#include "parts/rows.cuh"
#include "parts/statistics.cuh"

namespace attnmask {

constexpr int kCombineThreads = 128, kCombinedRows = kCombineThreads / kWarp;

struct CombineParams {
  Tensor out;
  Stats stats;
  float scale_log2;
  const float *sinks, *partial_out;
  const float2* partial_stats;  // (row_max, row_sum)
  uint8_t* residual;
  int splits;
};

// A warp takes a row: first a lane for each split, then a lane for each eight columns.
template <class T>
__global__ __launch_bounds__(kCombineThreads, 1) void attnmask_fwd_combine(const __grid_constant__ CombineParams p) {
  static_assert(kMaxSplits <= kWarp);
  const Row row(p.out, hw::block_index() * kCombinedRows + hw::thread_index() / kWarp);
  if (!row.exists) return;
  const int own = lane(), column = own * 8;
  const float2 part = own < p.splits ? hw::read(p.partial_stats + p.stats.rows(row.place, own)) : float2{-FLT_MAX, 0};
  float row_max = part.x;
#pragma unroll
  for (int lanes = 1; lanes < kWarp; lanes *= 2) row_max = fmaxf(row_max, hw::shuffle_xor(row_max, lanes));
  const float weight = hw::exp2((part.x - row_max) * p.scale_log2);
  float row_sum = part.y * weight;
#pragma unroll
  for (int lanes = 1; lanes < kWarp; lanes *= 2) row_sum += hw::shuffle_xor(row_sum, lanes);
  const RowResult result(row_max, row_sum, p.scale_log2, p.sinks ? p.sinks + row.place.head : nullptr);
  if (own == 0) result.write(p.stats, row.place);

  const int64_t first = int64_t(row.index) * p.out.dim + min(column, p.out.dim - 8);
  const int64_t pitch = p.stats.rows({0, 0, 0}, 1) * p.out.dim;
  Octet out;
#pragma unroll 4
  for (int split = 0; split < p.splits; ++split)
    out.add(p.partial_out + first + split * pitch, __int_as_float(hw::shuffle(__float_as_int(weight), split)));
  if (column >= p.out.dim) return;
  hw::write(row.in(p.out, column), out.narrowed<T>(result.normalizer));
  if (!p.residual) return;
  auto four = [&](int i) {
    auto value = [&](int j) { return out.values[i + j] * result.normalizer; };
    return shift_in_residuals<T>(shift_in_residuals<T>(0, value(2), value(3)), value(0), value(1));
  };
  hw::write(reinterpret_cast<uint2*>(p.residual + first), uint2{four(0), four(4)});
}

}  // namespace attnmask
