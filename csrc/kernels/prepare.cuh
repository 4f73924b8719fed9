// Opens a backward pass: delta = sum(out * grad_out) - grad_lse, and zeros in the far queries' rows of the dq buffer.
#pragma once
#include "parts/plan.cuh"
#include "parts/residual.cuh"
#include "parts/rows.cuh"
#include "parts/softmax.cuh"

namespace attnmask {

struct PrepareParams {
  Tensor out, grad_out;
  Stats stats;
  PlanView plan;
  const float* grad_lse;
  const uint8_t* residual;
  float *delta, *wide_dq;
  int dim;
};

template <class T>
DEVICE float dot(uint32_t a, uint16_t residuals, uint32_t b) {
  const float2 x = restored<T>(a, residuals), y = hw::unpack<T>(b);
  return x.x * y.x + x.y * y.y;
}

template <class T>
__global__ __launch_bounds__(kRowThreads) void prepare_kernel(const __grid_constant__ PrepareParams p) {
  const Row row(p.out);
  float sum = 0;
  if (row.exists) {
    const float log2_sum = hw::read(p.stats.at(row.place, kLog2Sum));
    for (int column = row.first_column(); column < p.out.dim; column += row.kColumnStride) {
      const uint4 a = hw::read(row.in(p.out, column)), b = hw::read(row.in(p.grad_out, column));
      const int64_t at = int64_t(row.index) * p.out.dim + column;
      const uint64_t r = p.residual ? hw::read(reinterpret_cast<const uint64_t*>(p.residual + at)) : 0;
      sum += dot<T>(a.x, r, b.x) + dot<T>(a.y, r >> 16, b.y) + dot<T>(a.z, r >> 32, b.z) + dot<T>(a.w, r >> 48, b.w);
    }
    if (log2_sum == INFINITY || log2_sum == 0) sum = 0;  // see QueryTerms
  }
#pragma unroll
  for (int lanes = 1; lanes < kRowLanes; lanes *= 2) sum += hw::shuffle_xor(sum, lanes);
  if (!row.exists) return;
  if (row.first_column() == 0)
    hw::write(p.delta + row.index, p.grad_lse ? sum - hw::read(p.grad_lse + row.index) : sum);

  if (!p.wide_dq || !p.plan.is_far(p.plan.row(row.place.batch, row.place.head), row.place.token)) return;
  float4* wide = reinterpret_cast<float4*>(p.wide_dq + int64_t(row.index) * p.dim);
  for (int i = lane() % kRowLanes; i < p.dim / 4; i += kRowLanes) hw::write(wide + i, float4{});
}

}  // namespace attnmask
