// The consumers' side of the plan: hiding scores, and clearing dead tokens out of shared memory.
#pragma once
#include "parts/feed.cuh"

namespace attnmask {

// The mask over one thread's two rows of a tile.
struct RowMask {
  int tokens[2];
  Span spans[2];  // empty for a dead token and for an unused row

  DEVICE RowMask(const Schedule& schedule, const PlanView& plan, const Item& item, int part) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      tokens[r] = schedule.row_place(item.place, part, r, plan.own_length).token;
      spans[r] = tokens[r] < 0 ? Span{0, 0} : plan.span(item.plan_row, tokens[r]);
    }
  }

  DEVICE bool is_dead(int r) const { return spans[r].empty(); }

  // Replaces hidden scores, which may be NaN, by -inf. For a whole warp.
  template <int N>
  DEVICE void apply(float (&scores)[N / 2], const Step<N>& step, const PlanView& plan, const Item& item) const {
    constexpr int kWords = Step<N>::kWords;
    const int first = step.first, flags = step.flags;
    const bool inside = spans[0].covers(first, N) && spans[1].covers(first, N);
    if (!hw::ballot(!inside || flags & (kTestColumns | kTestTags | kTestBits))) return;

#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      const int start = first + w * 32;
      uint32_t seen[2];  // a bit for each of 32 columns
#pragma unroll
      for (int r = 0; r < 2; ++r) seen[r] = low_bits(spans[r].hi - start) & ~low_bits(spans[r].lo - start);
      if (flags & kTestColumns) seen[0] &= step.visible[w], seen[1] &= step.visible[w];
      if (flags & kTestTags) test_tags(seen, start, plan, item.plan_row);
      if (flags & kTestBits) test_bits(seen, start, plan, item.plan_row);
#pragma unroll
      for (int r = 0; r < 2; ++r) seen[r] >>= fragment_column(0);
#pragma unroll
      for (int e = w * 16; e < (w + 1) * 16 && e < N / 2; ++e)
        if (!(seen[row_of(e)] & 1u << (e / 4 % 4 * 8 + e % 2))) scores[e] = -INFINITY;
    }
  }

 private:
  DEVICE static uint32_t low_bits(int count) { return hw::funnel_left(~0u, 0, max(count, 0)); }

  // Each lane holds one column's tags, and a ballot compares them with one row's.
  DEVICE void test_tags(uint32_t (&seen)[2], int start, const PlanView& plan, int row) const {
    const Field alt = plan.fields > kAlt ? kAlt : kTag;
    const int column = min(start + lane(), plan.other_length - 1);
    const int column_tag = plan.other_field(row, kTag, column), column_alt = plan.other_field(row, alt, column);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = max(tokens[r], 0);
      const int own_tag = plan.own_field(row, kTag, token), own_alt = plan.own_field(row, alt, token);
#pragma unroll 1
      for (int quad = 0; quad < kWarp / 4; ++quad) {
        const int row_tag = hw::shuffle(own_tag, quad * 4), row_alt = hw::shuffle(own_alt, quad * 4);
        const uint32_t matches = hw::ballot(column_tag == row_tag || column_alt == row_alt);
        if (quad == lane() / 4) seen[r] &= matches;
      }
    }
  }

  DEVICE void test_bits(uint32_t (&seen)[2], int start, const PlanView& plan, int row) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = max(tokens[r], 0), word = start / 32;
      seen[r] &= hw::funnel_right(plan.bit_word(row, token, word), plan.bit_word(row, token, word + 1), start);
    }
  }
};

// A weight of zero does not cancel a NaN, so dead streamed tokens become zeros before a product sums over them.
// Each warpgroup clears all of them: writing the same zeros twice is cheaper than waiting for each other.
template <int N, class... Matrices>
DEVICE void clear_dead(const Step<N>& step, int group, Matrices&... matrices) {
  if (!uniform(step.flags & kHasDead)) return;
#pragma unroll 1
  for (int row = thread_in_group(); row < N; row += kWarpgroup)
    if (step.dead[row / 32] >> row % 32 & 1) (matrices.zero_row(row), ...);
  publish_stores(group);
}

}  // namespace attnmask
