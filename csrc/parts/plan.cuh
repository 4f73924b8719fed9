// Reads the plan of attnmask/core/plan.py from one side: `own` tokens stay put while `other` tokens stream past.
#pragma once
#include <climits>

#include "parts/threads.cuh"

namespace attnmask {

enum Field { kLo, kHi, kTag, kSolid, kAlt };
constexpr int kDeadTag = -1, kCellAny = 1, kCellAll = 2;

struct Span {
  int lo, hi;

  DEVICE static Span none() { return {INT_MAX, 0}; }  // what a hull grows from
  DEVICE bool empty() const { return hi <= lo; }
  DEVICE int length() const { return hi - lo; }
  DEVICE bool holds(int x) const { return lo <= x && x < hi; }
  DEVICE bool covers(int first, int count) const { return lo <= first && first + count <= hi; }
  DEVICE bool meets(int first, int count) const { return lo < first + count && first < hi; }
  DEVICE Span hull(Span x) const { return x.empty() ? *this : Span{min(lo, x.lo), max(hi, x.hi)}; }
  DEVICE Span within(int length) const {
    const int end = max(min(hi, length), 0);
    return {min(max(lo, 0), end), end};
  }
  DEVICE Span warp_hull() const { return {hw::warp_min(lo), hw::warp_max(hi)}; }
};

struct PlanView {
  const int *own, *other;  // null without a mask
  const uint32_t* bits;    // by own token
  const int8_t* cells;
  int batch, heads, fields, own_length, other_length;
  int own_cell_stride, other_cell_stride;
  int near_span;  // own tokens with a longer interval are another kernel's, and count as dead

  DEVICE int row(int b, int head) const { return b % batch * heads + (heads > 1 ? head : 0); }

  DEVICE int own_field(int row, Field field, int token) const {
    return hw::read(own + (int64_t(row) * fields + field) * own_length + token);
  }
  DEVICE int other_field(int row, Field field, int token) const {
    return hw::read(other + (int64_t(row) * fields + field) * other_length + token);
  }

  // Where a plan row's own intervals start.
  DEVICE const int* intervals(int row) const { return own + int64_t(row) * fields * own_length; }

  // Clamped, so that not even a corrupt plan leads outside the tensors.
  DEVICE Span whole_span(const int* intervals, int token) const {
    if (!own) return {0, other_length};
    return Span{hw::read(intervals + token), hw::read(intervals + own_length + token)}.within(other_length);
  }
  DEVICE bool is_far(int row, int token) const { return whole_span(intervals(row), token).length() > near_span; }
  DEVICE Span if_near(Span whole) const { return whole.length() > near_span ? Span{0, 0} : whole; }

  DEVICE int other_span_length(int row, int token) const {
    if (!other) return own_length;
    return Span{other_field(row, kLo, token), other_field(row, kHi, token)}.within(own_length).length();
  }
  // Plans without tags have one implied tag, 0.
  DEVICE int other_tag(int row, int token) const {
    const int value = other_field(row, fields > kTag ? kTag : kHi, token);
    return fields > kTag ? value : value > 0 ? 0 : kDeadTag;
  }

  DEVICE uint32_t bit_word(int row, int token, int word) const {
    const int words = ceil_div(other_length, 32);
    return word < words ? hw::read(bits + (int64_t(row) * own_length + token) * words + word) : 0;
  }
  DEVICE int cell(int row, int own_cell, int other_cell) const {
    const int64_t per_row = int64_t(ceil_div(own_length, 32)) * ceil_div(other_length, 32);
    return hw::read(cells + row * per_row + int64_t(own_cell) * own_cell_stride +
                    int64_t(other_cell) * other_cell_stride);
  }

  // The mean interval length of the live tokens in a fixed sample. For a whole warp.
  DEVICE int sampled_span() const {
    constexpr int kPerLane = 2, kCap = 1 << 24;  // the cap keeps the sum in range
    int total = 0, live = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const uint32_t golden = (lane() * kPerLane + i + 1) * 2654435769u;  // spreads evenly over any length
      const int sample_row = uint64_t(lane()) * (batch * heads) / kWarp;
      const int length = whole_span(intervals(sample_row), uint64_t(golden) * own_length >> 32).length();
      total += min(length, kCap);
      live += length > 0;
    }
    return hw::warp_sum(total) / max(hw::warp_sum(live), 1);
  }
};

}  // namespace attnmask
