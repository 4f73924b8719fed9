// Opens a backward pass: each query's record, and zeros in the far queries' rows of the dq buffer.
#pragma once
#include "parts/plan.cuh"
#include "parts/residual.cuh"
#include "parts/rows.cuh"
#include "parts/statistics.cuh"

namespace attnmask {

struct PrepareParams {
  Tensor out, grad_out;
  Stats stats;
  PlanView plan;
  const float* grad_lse;
  const uint8_t* residual;
  QueryRecord* records;
  float* wide_dq;
  float scale_log2;
  int dim;
};

template <class T>
DEVICE float dot(uint32_t a, uint16_t residuals, uint32_t b) {
  const float2 x = restored<T>(a, residuals), y = hw::unpack<T>(b);
  return x.x * y.x + x.y * y.y;
}

DEVICE QueryRecord record_of(const PrepareParams& p, const Row& row, float out_dot_grad) {
  const float row_max = hw::read(p.stats.at(row.place, kRowMax)), log2_sum = hw::read(p.stats.at(row.place, kLog2Sum));
  if (log2_sum == INFINITY) return {};  // a dead query's gradient may be NaN
  const float logit = row_max * p.scale_log2, grad_lse = p.grad_lse ? hw::read(p.grad_lse + row.index) : 0;
  const bool is_huge = fabsf(logit) > kHugeLogit;
  return {out_dot_grad - grad_lse, is_huge ? -log2_sum : -logit - log2_sum, is_huge ? row_max : 0,
          log2_sum == 0 ? -grad_lse : NAN};
}

template <class T>
__global__ __launch_bounds__(kRowThreads) void attnmask_bwd_prepare(const __grid_constant__ PrepareParams p) {
  const Row row(p.out);
  float sum = 0;
  if (row.exists) {
    for (int column = row.first_column(); column < p.out.dim; column += row.kColumnStride) {
      const uint4 a = hw::read(row.in(p.out, column)), b = hw::read(row.in(p.grad_out, column));
      const int64_t at = int64_t(row.index) * p.out.dim + column;
      const uint64_t r = p.residual ? hw::read(reinterpret_cast<const uint64_t*>(p.residual + at)) : 0;
      sum += dot<T>(a.x, r, b.x) + dot<T>(a.y, r >> 16, b.y) + dot<T>(a.z, r >> 32, b.z) + dot<T>(a.w, r >> 48, b.w);
    }
  }
#pragma unroll
  for (int lanes = 1; lanes < kRowLanes; lanes *= 2) sum += hw::shuffle_xor(sum, lanes);
  if (!row.exists) return;
  if (row.first_column() == 0) hw::write(p.records + row.index, record_of(p, row, sum));

  if (!p.wide_dq || !p.plan.is_far(p.plan.row(row.place.batch, row.place.head), row.place.token)) return;
  float4* wide = reinterpret_cast<float4*>(p.wide_dq + int64_t(row.index) * wide_dq_pitch(p.dim));
  for (int i = lane() % kRowLanes; i < wide_dq_pitch(p.dim) / 4; i += kRowLanes) hw::write(wide + i, float4{});
}

}  // namespace attnmask
