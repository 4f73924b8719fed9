// From dot products to weights, in both passes, and the row statistics that attnmask/core/call.py defines.
#pragma once
#include <cfloat>

#include "parts/matrix.cuh"

namespace attnmask {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

// The hardware's tanh has 11 bits, and a softcap multiplies its error.
DEVICE float accurate_tanh(float x) {
  const float near_zero = x - x * x * x * (1.f / 3), elsewhere = 1 - 2 * hw::reciprocal(hw::exp2(x * (2 * kLog2E)) + 1);
  return fabsf(x) < 0.03f ? near_zero : elsewhere;
}

struct Scoring {
  bool raw;       // scores stay bare dot products, and the scale is in `unit`
  float unit;     // base-2 logits per score
  float factor;   // unless raw: the scale, over the softcap if there is one
  float softcap;  // or 0

  template <int Count>
  DEVICE void to_scores(float (&dots)[Count]) const {
    if (raw) return;
#pragma unroll
    for (int e = 0; e < Count; ++e) dots[e] *= factor;
    if (softcap == 0) return;
#pragma unroll
    for (int e = 0; e < Count; ++e) dots[e] = softcap * accurate_tanh(dots[e]);
  }

  // Subtracting before scaling keeps huge scores exact.
  DEVICE float weight(float score, float top, float log2_sum = 0) const {
    return hw::exp2((score - top) * unit - log2_sum);
  }
};

// Numbers the rows of a contiguous [splits, batch, heads, length, ...] tensor.
struct RowIndex {
  int batch, heads, length;

  DEVICE int64_t operator()(Place at, int split = 0) const {
    return ((int64_t(split) * batch + at.batch) * heads + at.head) * length + at.token;
  }
};

enum StatRow { kLse, kTop, kLog2Sum, kStatRows };

struct Stats {
  float* data;
  RowIndex rows;

  DEVICE float* at(Place place, StatRow stat) const {
    return data + ((int64_t(place.batch) * rows.heads + place.head) * kStatRows + stat) * rows.length + place.token;
  }
};

// A finished row: its statistics, and what its weighted sum is to be multiplied by.
struct RowResult {
  float lse = -INFINITY, top = 0, log2_sum = INFINITY, normalizer = 0;

  DEVICE RowResult(float row_top, float sum, float unit, const float* sink) {
    if (sum != 0) {
      top = row_top;
      log2_sum = log2f(sum);
      lse = (top * unit + log2_sum) * kLn2;
      normalizer = hw::reciprocal(sum);
    }
    if (sink) add_sink(hw::read(sink), sum != 0);
  }

  DEVICE void write(const Stats& stats, Place place) const {
    hw::write(stats.at(place, kLse), lse);
    hw::write(stats.at(place, kTop), top);
    hw::write(stats.at(place, kLog2Sum), log2_sum);
  }

 private:
  // In logarithms, since the sink may lie far above the top score.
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

// The running maximum and sum of one thread's two rows. The sums are this thread's share only.
struct OnlineSoftmax {
  float top[2] = {-FLT_MAX, -FLT_MAX}, sum[2] = {}, shrink[2];

  template <int Count>
  DEVICE void to_weights(float (&scores)[Count], const Scoring& scoring) {
    float best[2] = {top[0], top[1]};
#pragma unroll
    for (int e = 0; e < Count; ++e) best[row_of(e)] = fmaxf(best[row_of(e)], scores[e]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      best[r] = row_max(best[r]);
      shrink[r] = scoring.weight(top[r], best[r]);
      top[r] = best[r];
      sum[r] *= shrink[r];
    }
#pragma unroll
    for (int e = 0; e < Count; ++e) {
      scores[e] = scoring.weight(scores[e], top[row_of(e)]);
      sum[row_of(e)] += scores[e];
    }
  }

  // Brings what earlier steps have summed down to the latest maximum.
  template <int Count>
  DEVICE void rescale(float (&out)[Count]) const {
#pragma unroll
    for (int e = 0; e < Count; ++e) out[e] *= shrink[row_of(e)];
  }
};

// What the backward pass knows about a query. The default gives zero weights.
struct QueryTerms {
  float top = 0, log2_sum = INFINITY, delta = 0;

  // Where one key has all the weight, its gradient would cancel against delta's sum, so both are left out.
  DEVICE float centered(float weight_grad) const { return weight_grad * float(log2_sum != 0) - delta; }

  DEVICE static QueryTerms read(const Stats& stats, const float* delta, Place place) {
    const QueryTerms terms{hw::read(stats.at(place, kTop)), hw::read(stats.at(place, kLog2Sum)),
                           hw::read(delta + stats.rows(place))};
    return terms.log2_sum == INFINITY ? QueryTerms{} : terms;  // a dead query's delta may be NaN
  }
};

// `terms(e)` gives the QueryTerms of element `e`.
template <int Count, class Terms>
DEVICE void recompute_weights(float (&scores)[Count], const Scoring& scoring, Terms terms) {
#pragma unroll
  for (int e = 0; e < Count; ++e) scores[e] = scoring.weight(scores[e], terms(e).top, terms(e).log2_sum);
}

// Turns masked scores into weights, and `grads` from the weights' gradients into the logits'.
// The product that writes `grads` is still running on entry, and the exponentials overlap it.
template <int Count, class Terms>
DEVICE void softmax_backward(float (&scores)[Count], float (&grads)[Count], const Scoring& scoring, Terms terms) {
  if (scoring.softcap != 0) {  // its slope needs the scores, so it is applied before they become weights
    const float inverse = hw::reciprocal(scoring.softcap);
    finish_products<0>(grads);
#pragma unroll
    for (int e = 0; e < Count; ++e) {
      const float tanh = scores[e] * inverse;  // -inf where hidden
      grads[e] = terms(e).centered(grads[e]) * fmaxf(1 - tanh * tanh, 0);
    }
  }
  recompute_weights(scores, scoring, terms);
  finish_products<0>(grads);
  if (scoring.softcap == 0) {
#pragma unroll
    for (int e = 0; e < Count; ++e) grads[e] = terms(e).centered(grads[e]);
  }
#pragma unroll
  for (int e = 0; e < Count; ++e) grads[e] *= scores[e];
}

}  // namespace attnmask
