// Closes a backward pass: turns fp32 sums into gradients. They are the far queries' dq, or the splits of dk and dv.
#pragma once
#include "parts/plan.cuh"
#include "parts/rows.cuh"
#include "parts/statistics.cuh"

namespace attnmask {

struct FinishDqParams {
  Tensor dq;
  const float* wide_dq;
  float scale;
  PlanView plan;
};

template <class T>
__global__ __launch_bounds__(kRowThreads) void attnmask_bwd_finish_dq(const __grid_constant__ FinishDqParams p) {
  const Row row(p.dq);
  if (!row.exists || !p.plan.is_far(p.plan.row(row.place.batch, row.place.head), row.place.token)) return;
  for (int column = row.first_column(); column < p.dq.dim; column += row.kColumnStride) {
    const float* panel = p.wide_dq + int64_t(row.index) * wide_dq_pitch(p.dq.dim) + column / 32 * 32;
    Octet sum;
    sum.add(panel + 4 * addend_unit(column / 8 % 4, 0), 1, 4 * addend_unit(0, 1));
    hw::write(row.in(p.dq, column), sum.narrowed<T>(p.scale));
  }
}

struct SplitSums {
  Tensor to;
  const float* from;  // [splits, batch, heads, length, dim], or null
  float scale;
};

struct ReduceParams {
  SplitSums dk, dv;
  Tensor keys;
  int splits;
};

template <class T>
__global__ __launch_bounds__(kRowThreads) void attnmask_bwd_reduce(const __grid_constant__ ReduceParams p) {
  const Row row(p.keys);
  if (!row.exists) return;
  const int64_t rows = int64_t(p.keys.batch * p.keys.heads) * p.keys.length;
  auto reduce = [&](const SplitSums& sums) {
    for (int column = row.first_column(); sums.from && column < sums.to.dim; column += row.kColumnStride) {
      const float* from = sums.from + int64_t(row.index) * sums.to.dim + column;
      Octet sum;
#pragma unroll 4
      for (int split = 0; split < p.splits; ++split, from += rows * sums.to.dim) sum.add(from, 1);
      hw::write(row.in(sums.to, column), sum.narrowed<T>(sums.scale));
    }
  };
  reduce(p.dk);
  reduce(p.dv);
}

}  // namespace attnmask
