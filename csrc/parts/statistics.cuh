// The row statistics that attnmask/core/call.py defines, and what the backward pass makes of them.
#pragma once
#include "parts/matrix.cuh"

namespace attnmask {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
// Up to this base-2 logit, scaling and shifting a score are one FMA. Beyond it the maximum is subtracted first.
constexpr float kHugeLogit = 256;

// Numbers the rows of a contiguous [splits, batch, heads, length, ...] tensor.
struct RowIndex {
  int batch, heads, length;

  DEVICE int64_t operator()(Place at, int split = 0) const {
    return int64_t((split * batch + at.batch) * heads + at.head) * length + at.token;
  }
};

enum StatRow { kLse, kRowMax, kLog2Sum, kStatRows };

struct Stats {
  float* data;
  RowIndex rows;

  DEVICE float* at(Place place, StatRow stat) const {
    return data + (int64_t(place.batch * rows.heads + place.head) * (kStatRows * rows.length) + place.token) +
           stat * rows.length;
  }
};

// A finished row: its statistics, and what its weighted sum is to be multiplied by.
struct RowResult {
  float lse, row_max, log2_sum, normalizer;

  DEVICE RowResult(float max_score, float row_sum, float scale_log2, const float* sink) {
    const bool has_keys = row_sum != 0;
    const float logarithm = row_sum == 1 ? 0 : hw::log2(row_sum);
    row_max = has_keys ? max_score : 0;
    log2_sum = has_keys ? logarithm : INFINITY;
    lse = (row_max * scale_log2 + logarithm) * kLn2;
    normalizer = has_keys ? hw::reciprocal(row_sum) : 0;
    if (sink) add_sink(hw::read(sink), has_keys);
  }

  DEVICE void write(const Stats& stats, Place place) const {
    hw::write(stats.at(place, kLse), lse);
    hw::write(stats.at(place, kRowMax), row_max);
    hw::write(stats.at(place, kLog2Sum), log2_sum);
  }

 private:
  // In logarithms, since the sink may lie far above the largest score.
  DEVICE void add_sink(float sink, bool has_keys) {
    if (!has_keys) {
      lse = sink;
      return;
    }
    const float lead = (sink - lse) * kLog2E, overlap = log2f(1 + hw::exp2(-fabsf(lead)));
    const float growth = fmaxf(lead, 0) + overlap;
    lse = fmaxf(lse, sink) + overlap * kLn2;
    log2_sum += growth;
    normalizer *= hw::exp2(-growth);
  }
};

// What the backward pass knows about a query. A weight is `exp2((score - base) * scale_log2 + shift)`, and a logit's
// gradient `weight * (its gradient - delta)`. The default is a dead query's, and gives zero weights.
struct alignas(16) QueryRecord {
  float delta = 0, shift = -INFINITY;
  float base = 0;  // the row's maximum, if that is huge
  // Where one key has all the weight, its gradient cancels against the sum in delta. This is delta without that sum,
  // for *delicate* queries to use in place of both; NaN for the other rows.
  float lone_delta = NAN;

  DEVICE bool is_lone() const { return !isnan(lone_delta); }

  // Whether a warp's queries are delicate: any is huge, or all are lone, so that nothing larger hides their rounding.
  template <int Count>
  DEVICE static bool settle(QueryRecord (&records)[Count]) {
    bool huge = false, ordinary = false;
#pragma unroll
    for (const QueryRecord& record : records)
      huge |= record.base != 0, ordinary |= record.shift != -INFINITY && !record.is_lone();
    const bool delicate = hw::any(huge) || !hw::any(ordinary);
#pragma unroll
    for (QueryRecord& record : records)
      if (delicate && record.is_lone()) record.delta = record.lone_delta;
    return delicate;
  }

  DEVICE static QueryRecord read(const QueryRecord* from) {
    const float4 fields = hw::read(reinterpret_cast<const float4*>(from));
    return {fields.x, fields.y, fields.z, fields.w};
  }
};

}  // namespace attnmask
