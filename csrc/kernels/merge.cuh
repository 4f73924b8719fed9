// Joins the partial results of a forward pass whose keys were split among blocks.
#pragma once
#include "parts/residual.cuh"
#include "parts/rows.cuh"
#include "parts/softmax.cuh"

namespace attnmask {

struct MergeParams {
  Tensor out;
  Stats stats;
  Scoring scoring;
  const float *sinks, *partial_out;
  const float2* partial_stats;  // (top, sum)
  uint16_t* residual;
  int splits;
};

template <class T>
__global__ __launch_bounds__(kRowThreads, 1) void merge_kernel(const __grid_constant__ MergeParams p) {
  const Row row(p.out);
  if (!row.exists) return;
  auto partial_stats = [&](int split) { return hw::read(p.partial_stats + p.stats.rows(row.place, split)); };

  float top = -FLT_MAX, sum = 0;
  for (int split = 0; split < p.splits; ++split) top = fmaxf(top, partial_stats(split).x);
  for (int split = 0; split < p.splits; ++split)
    sum += partial_stats(split).y * p.scoring.weight(partial_stats(split).x, top);
  const RowResult result(top, sum, p.scoring.unit, p.sinks ? p.sinks + row.place.head : nullptr);
  if (row.first_column() == 0) result.write(p.stats, row.place);

  for (int column = row.first_column(); column < p.out.dim; column += row.kColumnStride) {
    Octet out;
    for (int split = 0; sum != 0 && split < p.splits; ++split)
      out.add(p.partial_out + p.stats.rows(row.place, split) * p.out.dim + column,
              p.scoring.weight(partial_stats(split).x, top));
    hw::write(row.in(p.out, column), out.narrowed<T>(result.normalizer));
#pragma unroll
    for (int i = 0; i < 8; i += 2)
      if (p.residual)
        hw::write(p.residual + (int64_t(row.index) * p.out.dim + column + i) / 2,
                  residuals_of<T>(out.values[i] * result.normalizer, out.values[i + 1] * result.normalizer));
  }
}

}  // namespace attnmask
