// The consumers' side of the plan: hiding scores, and clearing dead tokens out of shared memory.
#pragma once
#include "parts/feed.cuh"

namespace attnmask {

// Which runs of 32 columns hold a pair that one of a warp's rows may see. The others need no arithmetic.
template <int N>
struct Seen {
  static constexpr uint32_t kAll = (1u << Step<N>::kWords) - 1;
  uint32_t words = kAll;

  // Calls `seen(e)` or `unseen(e)` for each element of an accumulator.
  template <class IfSeen, class IfUnseen>
  DEVICE void each(IfSeen seen, IfUnseen unseen) const {
    if (words == kAll) {
#pragma unroll
      for (int e = 0; e < N / 2; ++e) seen(e);
      return;
    }
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w) {
      if (words >> w & 1) {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (w * 16 + i < N / 2) seen(w * 16 + i);
      } else {
#pragma unroll
        for (int i = 0; i < 16; ++i)
          if (w * 16 + i < N / 2) unseen(w * 16 + i);
      }
    }
  }
};

// The mask over one thread's two rows of a tile.
struct RowMask {
  const Schedule& schedule;
  const PlanView& plan;
  const Item& item;
  int part;
  Span spans[2];  // empty for a dead token and for an unused row

  DEVICE RowMask(const Schedule& schedule, const PlanView& plan, const Item& item, int part)
      : schedule(schedule), plan(plan), item(item), part(part) {
    const Fragment own;
    const int* intervals = plan.intervals(item.plan_row);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = place(own.row(r)).token;
      spans[r] = token < 0 ? Span{0, 0} : plan.if_near(plan.whole_span(intervals, token));
    }
  }

  DEVICE Place part_place() const { return schedule.part_place(item.place, part); }
  DEVICE Place place(int row) const { return schedule.row_place(item.place, part, row, plan.own_length); }
  DEVICE bool is_dead(int r) const { return spans[r].empty(); }

  // The stationary side's `clear_dead`, for a whole warpgroup.
  template <class... Matrices>
  DEVICE void clear_dead_rows(int group, Matrices&... matrices) const {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (is_dead(r)) (matrices.zero_row(Fragment().row(r), lane() % 4, 4), ...);
    publish_stores(group);
  }

  // A dead row's sums may have turned NaN beside another row's.
  template <int Count>
  DEVICE static void zero_rows(float (&sums)[Count], bool first, bool second) {
    if (!hw::any(first || second)) return;
#pragma unroll
    for (int e = 0; e < Count; ++e) sums[e] = (row_of(e) ? second : first) ? 0 : sums[e];
  }

  // Replaces hidden scores, which may be NaN, by -inf, but for those that it returns as unseen. For a whole warp.
  template <int N>
  DEVICE Seen<N> apply(float (&scores)[N / 2], const HeldStep<N>& step) const {
    Seen<N> result;
    if (!(step.flags & kPartial)) return result;
    const int first = step.record->first, tests = step.flags & (kTestColumns | kTestTags | kTestBits);
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w) {
      const int start = first + w * 32, count = min(32, N - w * 32);
      uint32_t seen[2];  // a bit for each of 32 columns
#pragma unroll
      for (int r = 0; r < 2; ++r) seen[r] = low_bits(spans[r].hi - start) & ~low_bits(spans[r].lo - start);
      if (tests) {
        if (tests & kTestColumns) seen[0] &= step.record->visible[w], seen[1] &= step.record->visible[w];
        if (tests & kTestTags) test_tags(seen, start);
        if (tests & kTestBits) test_bits(seen, start);
      }
      if (!hw::any(seen[0] | seen[1])) {
        result.words &= ~(1u << w);
        continue;
      }
      if (!hw::any(~(seen[0] & seen[1]))) continue;
      const int first_column = Fragment().column(0);
#pragma unroll
      for (int r = 0; r < 2; ++r) seen[r] >>= first_column;
#pragma unroll
      for (int e = 0; e < 16; ++e)
        if (e < count / 2 && !(seen[row_of(e)] & 1u << (e / 4 * 8 + e % 2))) scores[w * 16 + e] = -INFINITY;
    }
    return result;
  }

 private:
  DEVICE static uint32_t low_bits(int count) { return hw::funnel_left(~0u, 0, max(count, 0)); }

  // Each lane holds one column's tags, and a ballot compares them with one row's.
  DEVICE void test_tags(uint32_t (&seen)[2], int start) const {
    const Field alt = plan.fields > kAlt ? kAlt : kTag;
    const int row = item.plan_row, column = min(start + lane(), plan.other_length - 1), own_quad = lane() / 4;
    const int column_tag = plan.other_field(row, kTag, column), column_alt = plan.other_field(row, alt, column);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int token = max(place(Fragment().row(r)).token, 0);
      const int own_tag = plan.own_field(row, kTag, token), own_alt = plan.own_field(row, alt, token);
#pragma unroll 1
      for (int quad = 0; quad < kWarp / 4; ++quad) {
        const int row_tag = hw::shuffle(own_tag, quad * 4), row_alt = hw::shuffle(own_alt, quad * 4);
        const uint32_t matches = hw::ballot(column_tag == row_tag || column_alt == row_alt);
        if (quad == own_quad) seen[r] &= matches;
      }
    }
  }

  DEVICE void test_bits(uint32_t (&seen)[2], int start) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = item.plan_row, token = max(place(Fragment().row(r)).token, 0), word = start / 32;
      seen[r] &= hw::funnel_right(plan.bit_word(row, token, word), plan.bit_word(row, token, word + 1), start);
    }
  }
};

// A weight of zero does not cancel a NaN, so dead streamed tokens become zeros before a product sums over them.
// Each warpgroup clears all of them: writing the same zeros twice is cheaper than waiting for each other.
template <int N, class... Matrices>
DEVICE void clear_dead(const HeldStep<N>& step, int group, Matrices&... matrices) {
  if (!(step.flags & kHasDead)) return;
#pragma unroll 1
  for (int row = thread_in_group(); row < N; row += kWarpgroup)
    if (step.record->dead[row / 32] >> row % 32 & 1) (matrices.zero_row(row), ...);
  publish_stores(group);
}

}  // namespace attnmask
