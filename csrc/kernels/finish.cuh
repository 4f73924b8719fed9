// Closes a backward pass: turns fp32 sums into a gradient. They are the far queries' dq, or the splits of dk or dv.
#pragma once
#include "parts/plan.cuh"
#include "parts/rows.cuh"
#include "parts/softmax.cuh"

namespace attnmask {

struct FinishParams {
  Tensor to;
  const float* from;  // [splits, batch, heads, length, dim]
  int splits;
  float scale;
  bool far_only;
  PlanView plan;
};

template <class T>
__global__ __launch_bounds__(kRowThreads) void finish_kernel(const __grid_constant__ FinishParams p) {
  const Row row(p.to);
  if (!row.exists) return;
  if (p.far_only && !p.plan.is_far(p.plan.row(row.place.batch, row.place.head), row.place.token)) return;
  const RowIndex rows = {p.to.batch, p.to.heads, p.to.length};
  for (int column = row.first_column(); column < p.to.dim; column += row.kColumnStride) {
    Octet sum;
#pragma unroll 2
    for (int split = 0; split < p.splits; ++split) sum.add(p.from + rows(row.place, split) * p.to.dim + column, 1);
    hw::write(row.in(p.to, column), sum.narrowed<T>(p.scale));
  }
}

}  // namespace attnmask
