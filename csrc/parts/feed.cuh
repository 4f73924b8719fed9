// The producer warp's loop. It takes tiles from the scheduler, walks each tile's range of the other side in steps,
// drops the steps that no row sees, and tells the consumers what the others need.
#pragma once
#include "parts/ring.cuh"
#include "parts/scheduler.cuh"

namespace attnmask {

template <int Parts>
struct Tile {
  Item item;  // a negative batch ends the kernel
  Span ranges[Parts];
};

enum StepFlag {
  kEnd = 1,          // no step: the tile is complete
  kTestColumns = 2,  // `visible` hides some tokens from every row
  kTestTags = 4,
  kTestBits = 8,
  kHasDead = 16,  // `dead` marks tokens that may hold NaN
  kHasFar = 32,   // some streamed token's interval is longer than the kernel's `other_reach`
  kSkip = 64,     // never sent
};

template <int N>
struct Step {
  static constexpr int kWords = ceil_div(N, 32);
  int first, flags;
  uint32_t visible[kWords], dead[kWords];
};

// A step as a consumer holds it.
template <int N>
struct HeldStep {
  const Step<N>* record;
  int first, flags;
};

// What a tile's live tokens have in common.
struct Survey {
  Span range;       // holds every interval
  Span clean;       // steps in here need no look at the plan
  Span tags, alts;  // hold every tag, unless the tile is solid
  bool solid;
};

template <int Parts, int N>
struct Feed {
  Mailbox<Tile<Parts>> tiles;
  Mailbox<Step<N>> steps;
  Survey survey;  // of the producer's current tile; kept here, as the producer has few registers

  DEVICE void init(int groups) {
    tiles.init(groups);
    steps.init(groups);
  }

  // The consumers' side. Both wait, and return false at the end: of the kernel, and of a tile.
  DEVICE bool receive_tile(unsigned n) { return uniform(tiles.receive(n).item.place.batch) >= 0; }
  DEVICE bool receive_step(unsigned n, HeldStep<N>& step) {
    const Step<N>& record = steps.receive(n);
    step = {&record, uniform(record.first), uniform(record.flags)};
    return !(step.flags & kEnd);
  }

  // Whether any row in one part of a tile may see the step.
  DEVICE bool concerns(unsigned tile, int part, const HeldStep<N>& step) {
    return Parts == 1 || uniform(tiles[tile].ranges[part].meets(step.first, N));
  }

  // `loader` starts the copies: `begin_tile(n, place, has_steps)`, `step(place, first)` and `end_tile(place)`.
  // It counts its slots in `steps`.
  template <class Loader>
  DEVICE void produce(const Schedule& schedule, const PlanView& plan, Loader loader, int other_reach = INT_MAX) {
    unsigned sent_tiles = 0, sent_steps = 0;
    int index = uniform(schedule.is_chosen(plan) ? hw::block_index() : schedule.items);
    while (index < schedule.items) {
      keep_uniform(sent_tiles, sent_steps, loader.steps);
      const int next = schedule.draw();  // early, to hide the atomic's latency
      Tile<Parts>& tile = tiles.draft(sent_tiles);
      const Item& item = tile.item;
      store_once(tile.item, schedule.item(index, plan));
      if (take_survey(schedule, plan, tile)) {
        tiles.send(sent_tiles);
        const Span range = {uniform(survey.range.lo), uniform(survey.range.hi)};
        loader.begin_tile(sent_tiles++, item.place, !range.empty());
        for (int first = range.lo; first < range.hi; first += N) {
          Step<N>& step = steps.draft(sent_steps);
          int flags = uniform(survey.clean.covers(first, N)) ? 0 : classify(schedule, plan, item, first, step);
          if (flags & kSkip) continue;
          if (other_reach != INT_MAX && has_far(plan, item.plan_row, first, other_reach)) flags |= kHasFar;
          if (hw::elect()) step.first = first, step.flags = flags;
          steps.send(sent_steps++);
          loader.step(item.place, first);
        }
        Step<N>& end = steps.draft(sent_steps);
        if (hw::elect()) end.flags = kEnd;
        steps.send(sent_steps++);
        loader.end_tile(item.place);
      }
      index = uniform(next);
    }
    Tile<Parts>& stop = tiles.draft(sent_tiles);
    if (hw::elect()) stop.item.place.batch = -1;
    tiles.send(sent_tiles);
  }

 private:
  // Stores what all lanes agree on, for all lanes to read.
  template <class Value>
  DEVICE static void store_once(Value& to, const Value& value) {
    hw::sync_warp();
    if (hw::elect()) to = value;
    hw::sync_warp();
  }

  // Fills in `tile` and `survey`. False if all of the tile's tokens are another kernel's.
  DEVICE bool take_survey(const Schedule& schedule, const PlanView& plan, Tile<Parts>& tile) {
    const Item& item = tile.item;
    const int row = uniform(item.plan_row);
    // Lanes past a part's end read its last token again, which keeps the warp together.
    Span range = Span::none(), common = {0, INT_MAX};
    bool solid = true, ours = false;
#pragma unroll 1
    for (int part = 0; part < Parts; ++part) {
      const int first = item.place.token + part * schedule.part_tokens;
      Span part_range = Span::none();
#pragma unroll
      for (int half = 0; half < kPartRows / kWarp; ++half) {
        const int token = min(first + min(half * kWarp + lane(), schedule.part_tokens - 1), plan.own_length - 1);
        const Span span = plan.whole_span(row, token);
        const bool is_solid = plan.fields <= kSolid || plan.own_field(row, kSolid, token);
        const bool is_ours = first < plan.own_length && span.length() <= plan.reach;
        ours |= is_ours;
        if (is_ours && !span.empty()) {
          solid &= is_solid;
          part_range = part_range.hull(span);
          common = {max(common.lo, span.lo), min(common.hi, span.hi)};
        }
      }
      part_range = part_range.warp_hull();
      if (hw::elect()) tile.ranges[part] = part_range;
      range = range.hull(part_range);
    }

    constexpr Span kAll = {0, INT_MAX};
    Survey found = {schedule.share(range, item.split, N), {0, 0}, kAll, kAll, !hw::ballot(!solid)};
    if (!plan.own) {
      found.clean = kAll;
    } else if (plan.fields <= kTag) {
      found.clean = range;  // such plans have no dead token inside a range
    } else if (found.solid) {
      found.clean = {hw::warp_max(common.lo), hw::warp_min(common.hi)};
    } else {
      found.tags = tag_hull(schedule, plan, item, kTag);
      found.alts = plan.fields > kAlt ? tag_hull(schedule, plan, item, kAlt) : found.tags;
    }
    store_once(survey, found);
    return hw::ballot(ours);
  }

  DEVICE static Span tag_hull(const Schedule& schedule, const PlanView& plan, const Item& item, Field field) {
    const int start = uniform(item.place.token), end = min(start + schedule.tile_tokens, plan.own_length);
    Span hull = Span::none();
#pragma unroll 1
    for (int first = start; first < end; first += kWarp) {
      const int tag = plan.own_field(item.plan_row, field, min(first + lane(), end - 1));
      if (tag != kDeadTag) hull = hull.hull({tag, tag + 1});
    }
    return hull.warp_hull();
  }

  // Returns a step's flags, and writes its `visible` and `dead`.
  DEVICE int classify(const Schedule& schedule, const PlanView& plan, const Item& item, int first, Step<N>& step) {
    const bool solid = uniform(survey.solid);
    int flags = 0;
    if (!solid) {
      if (plan.bits) flags = classify_cells(schedule, plan, item, first);
      else if (uniform(survey.tags.length() > 1 || survey.alts.length() > 1)) flags = kTestTags;
      if (flags & kSkip) return kSkip;
    }
    const int count = min(N, plan.other_length - first), own = lane();
    int tags[Step<N>::kWords];
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w)
      tags[w] = w * 32 + own < count ? plan.other_tag(item.plan_row, first + w * 32 + own) : kDeadTag;

    bool any_visible = false;
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w) {
      const bool exists = w * 32 + own < count, live = tags[w] != kDeadTag;
      bool matches = survey.tags.holds(tags[w]);
      if (plan.fields > kAlt && live && !matches)
        matches = survey.alts.holds(plan.other_field(item.plan_row, kAlt, first + w * 32 + own));
      const uint32_t visible = hw::ballot(matches), dead = hw::ballot(exists && !live);
      if (hw::elect()) step.visible[w] = visible, step.dead[w] = dead;
      any_visible |= visible != 0;
      if (dead) flags |= kHasDead;
      if (!solid && hw::ballot(exists && !matches)) flags |= kTestColumns;
    }
    return any_visible ? flags : kSkip;
  }

  DEVICE static int classify_cells(const Schedule& schedule, const PlanView& plan, const Item& item, int first) {
    static_assert(Step<N>::kWords < 8, "eight lanes cover the cells that a step touches");
    const int start = uniform(item.place.token);
    const int last_own = (min(start + schedule.tile_tokens, plan.own_length) - 1) / 32;
    const int other = min(first + lane() % 8 * 32, min(first + N, plan.other_length) - 1) / 32;
    int any = 0, all = kCellAll;
#pragma unroll 1
    for (int own = start / 32; own <= last_own; own += kWarp / 8) {
      const int cell = plan.cell(item.plan_row, min(own + lane() / 8, last_own), other);
      any |= cell;
      all &= cell;
    }
    if (!hw::ballot(any & kCellAny)) return kSkip;
    return hw::ballot(!all) ? kTestBits : 0;
  }

  DEVICE static bool has_far(const PlanView& plan, int row, int first, int reach) {
    bool far = false;
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w)
      far |= plan.other_span_length(row, min(first + w * 32 + lane(), plan.other_length - 1)) > reach;
    return hw::ballot(far);
  }
};

}  // namespace attnmask
