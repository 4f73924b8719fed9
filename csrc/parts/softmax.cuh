// From dot products to weights, in both passes.
#pragma once
#include <cfloat>
#include <initializer_list>

#include "parts/mask.cuh"
#include "parts/statistics.cuh"

namespace attnmask {

// The hardware's tanh has 11 bits, and a softcap multiplies its error. Near 0, where the exponential form cancels, the
// series takes over.
DEVICE float accurate_tanh(float x) {
  const float square = x * x, far = 1 - 2 * hw::reciprocal(hw::exp2(x * (2 * kLog2E)) + 1);
  float series = -1382.f / 155925;
  for (const float term : {62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = fmaf(series, square, term);
  return hw::select(square < 0.125f, x * series, far);
}

struct Scoring {
  bool raw;          // scores stay bare dot products, and the scale is in `scale_log2`
  float scale_log2;  // turns a score into a base-2 logit
  float per_octave;  // its inverse
  float factor;      // unless raw: the scale, over the softcap if there is one
  float softcap;     // or 0

  template <int Count>
  DEVICE void to_scores(float (&dots)[Count]) const {
    if (raw) return;
#pragma unroll
    for (int e = 0; e < Count; ++e) dots[e] *= factor;
#pragma unroll
    for (int first = 0; first < Count; first += 4) {
      if (!hw::any(softcap != 0)) return;  // asked each time, or ptxas interleaves them all and spills
#pragma unroll
      for (int e = first; e < first + 4; ++e) dots[e] = softcap * accurate_tanh(dots[e]);
    }
  }

  DEVICE float weight(float score, float shift) const { return hw::exp2(fmaf(score, scale_log2, shift)); }
};

// One thread's two rows. Weights are taken against a *reference* score that follows the row's maximum only when that
// has outgrown it by what the weights' format can hold, so most steps exchange and rescale nothing.
template <class T>
struct OnlineSoftmax {
  static constexpr float kHeadroom = std::is_same_v<T, hw::Half> ? 12 : 24;  // powers of two

  float lane_max[2] = {-INFINITY, -INFINITY}, lane_sum[2] = {};  // over this thread's columns
  float reference[2] = {-FLT_MAX, -FLT_MAX};
  float shift[2] = {};  // minus the reference's logit; 0 where that is huge, and is subtracted from the scores instead
  float rescale[2];
  bool must_rescale = false, has_huge = false;  // the same in all of the warp

  template <int N>
  DEVICE void to_weights(float (&scores)[N / 2], Seen<N> seen, const Scoring& scoring) {
    seen.each([&](int e) { lane_max[row_of(e)] = fmaxf(lane_max[row_of(e)], scores[e]); }, [](int) {});
    must_rescale = false;
    if (hw::any(has_outgrown(0, scoring) || has_outgrown(1, scoring))) move_references(scoring);
    if (has_huge) {
#pragma unroll
      for (int e = 0; e < N / 2; ++e) scores[e] -= base(row_of(e));
    }
    seen.each([&](int e) { lane_sum[row_of(e)] += scores[e] = scoring.weight(scores[e], shift[row_of(e)]); },
              [&](int e) { scores[e] = 0; });
  }

  // Brings what earlier steps have summed down to the latest references.
  template <int Count>
  DEVICE void rescale_sums(float (&acc)[Count]) const {
    if (!must_rescale) return;
#pragma unroll
    for (int e = 0; e < Count; ++e) acc[e] *= rescale[row_of(e)];
  }

  struct Row {
    float row_max, row_sum;  // the sum is of exp2((score - row_max) * scale_log2)
    float acc_scale;         // brings acc to those weights
  };

  // Of row `r`, which must differ between neighbouring lanes.
  DEVICE Row finish(bool r, const Scoring& scoring) const {
    const float row_max = quad_join(lane_max, r, [](float a, float b) { return fmaxf(a, b); });
    const float total = quad_join(lane_sum, r, [](float a, float b) { return a + b; });
    const float largest = scoring.weight(has_huge ? row_max - (r ? base(1) : base(0)) : row_max, r ? shift[1] : shift[0]);
    if (total == 0) return {-FLT_MAX, 0, 0};
    // As if it were 1, the largest weight is to bring no rounding into the output.
    const float multiplied = total - largest + hw::unpack<T>(hw::pack<T>(largest, 0)).x;
    const float row_sum = total == largest ? 1 : total * hw::reciprocal(largest);
    return {row_max, row_sum, row_sum * hw::reciprocal(multiplied)};
  }

 private:
  DEVICE bool has_outgrown(int r, const Scoring& scoring) const {
    return lane_max[r] - reference[r] > kHeadroom * scoring.per_octave;
  }

  DEVICE float base(int r) const { return shift[r] == 0 && reference[r] != -FLT_MAX ? reference[r] : 0; }

  DEVICE void move_references(const Scoring& scoring) {
    bool has_sums[2], is_huge[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      lane_max[r] = quad_max(lane_max[r]);
      const bool moves = has_outgrown(r, scoring);
      has_sums[r] = moves && reference[r] != -FLT_MAX;
      is_huge[r] = moves && fabsf(lane_max[r] * scoring.scale_log2) > kHugeLogit;
      rescale[r] = has_sums[r] ? hw::exp2((reference[r] - lane_max[r]) * scoring.scale_log2) : 1;
      if (moves) reference[r] = lane_max[r], shift[r] = is_huge[r] ? 0 : -lane_max[r] * scoring.scale_log2;
      lane_sum[r] *= rescale[r];
    }
    must_rescale = hw::any(has_sums[0] || has_sums[1]);
    has_huge |= hw::any(is_huge[0] || is_huge[1]);
  }
};

// Turns masked scores into weights. `queries` has each element's `QueryRecord` fields, and whether any is `delicate`.
template <int N, class Queries>
DEVICE void recompute_weights(float (&scores)[N / 2], Seen<N> seen, const Scoring& scoring, Queries& queries) {
  if (queries.delicate) {
#pragma unroll
    for (int e = 0; e < N / 2; ++e) scores[e] -= queries.base(e);
  }
  seen.each([&](int e) { scores[e] = scoring.weight(scores[e], queries.shift(e)); }, [&](int e) { scores[e] = 0; });
}

// Also turns `grads` from the weights' gradients into the logits'.
// The product that writes them is still running on entry, and the exponentials overlap it.
template <int N, class Queries>
DEVICE void softmax_backward(float (&scores)[N / 2], float (&grads)[N / 2], Seen<N> seen, const Scoring& scoring,
                             Queries& queries) {
  auto drop_what_cancels = [&] {
    if (!queries.delicate) return;
#pragma unroll
    for (int e = 0; e < N / 2; ++e) grads[e] *= queries.keep(e);
  };
  if (scoring.softcap != 0) {  // its slope needs the scores, so it is applied before they become weights
    const float inverse = hw::reciprocal(scoring.softcap);
    finish_products<0>(grads);
    drop_what_cancels();
#pragma unroll
    for (int e = 0; e < N / 2; ++e) {
      const float tanh = scores[e] * inverse;  // -inf where hidden
      grads[e] = (grads[e] - queries.delta(e)) * fmaxf(1 - tanh * tanh, 0);
    }
  }
  recompute_weights(scores, seen, scoring, queries);
  finish_products<0>(grads);
  if (scoring.softcap != 0) {
#pragma unroll
    for (int e = 0; e < N / 2; ++e) grads[e] *= scores[e];
    return;
  }
  drop_what_cancels();
  seen.each([&](int e) { grads[e] = (grads[e] - queries.delta(e)) * scores[e]; }, [&](int e) { grads[e] = 0; });
}

}  // namespace attnmask
