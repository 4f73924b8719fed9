// Deals a kernel's work out to persistent blocks. An item is one split of one tile of one *unit*: the heads
// of one batch row that share a tile.
#pragma once
#include "parts/matrix.cuh"
#include "parts/plan.cuh"

namespace attnmask {

struct Item {
  Place place;
  int split, plan_row;
};

struct Schedule {
  int* ticket;       // zero at launch; null if every block has one item
  const int* order;  // [plan rows, tiles], longest first; or null
  int items, units, units_per_batch, tiles, splits, section;
  int pack;             // heads in a unit
  int pack_reciprocal;  // 2^16 / pack, rounded up
  int part_tokens;      // tokens in 64 rows, each with `pack` heads; the rows left over are unused
  int tile_tokens;
  bool last_first;  // without `order`: causal masks make late queries and early keys the longest
  int min_span, max_span;

  // Two tilings may be launched for one call; the intervals' lengths decide which of them works.
  DEVICE bool is_chosen(const PlanView& plan) const {
    if (min_span == 0 && max_span == INT_MAX) return true;
    return Span{min_span, max_span}.holds(plan.sampled_span());
  }

  // The index of a further item, in lane 0 only.
  DEVICE int draw() const { return ticket && lane() == 0 ? hw::block_count() + hw::fetch_add(ticket, 1) : items; }

  // Units go a section at a time, so that what they stream stays in L2; within a section, long tiles go first.
  DEVICE Item item(unsigned index, const PlanView& plan) const {
    const unsigned per_section = section * tiles * splits, first_unit = index / per_section * section;
    const unsigned width = min(section, int(units - first_unit)), within = index % per_section;
    const unsigned unit = first_unit + within % width, rank = within / width / splits;
    const int batch = unit / units_per_batch, head = unit % units_per_batch * pack, row = plan.row(batch, head);
    const int tile = order ? hw::read(order + int64_t(row) * tiles + rank) : last_first ? tiles - 1 - rank : rank;
    return {{batch, head, tile * tile_tokens}, int(within / width % splits), row};
  }

  // One split's share of a tile's range, in whole steps.
  DEVICE Span split_range(Span range, int split, int step) const {
    if (splits == 1 || range.empty()) return range;
    const int length = ceil_div(ceil_div(range.length(), step), splits) * step;
    return {range.lo + split * length, min(range.hi, range.lo + (split + 1) * length)};
  }

  DEVICE Place part_place(Place tile, int part) const {
    return {tile.batch, tile.head, tile.token + part * part_tokens};
  }

  // The head and token in one row of a part. The token is -1 if the row holds none.
  DEVICE Place row_place(Place tile, int part, int row, int length) const {
    const int offset = row * pack_reciprocal >> 16;
    const int token = tile.token + part * part_tokens + offset;
    return {tile.batch, tile.head + row - offset * pack, offset < part_tokens && token < length ? token : -1};
  }
};

}  // namespace attnmask
