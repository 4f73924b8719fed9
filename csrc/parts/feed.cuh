// The producer warp's loop. It takes tiles from the scheduler, walks each tile's range of the other side in steps,
// drops the steps that no row sees, and tells the consumers what the others need.
#pragma once
#include "parts/pipeline.cuh"
#include "parts/scheduler.cuh"

namespace attnmask {

enum TileState { kStop, kNoSteps, kHasSteps };

template <int Parts>
struct Tile {
  Item item;
  int state;
  Span ranges[Parts];
};

enum StepFlag {
  kLast = 1,         // of its tile
  kPartial = 2,      // some pair is hidden
  kTestColumns = 4,  // `visible` hides some tokens from every row
  kTestTags = 8,
  kTestBits = 16,
  kHasDead = 32,  // `dead` marks tokens that may hold NaN
  kHasFar = 64,   // some streamed token's interval is longer than the kernel's `other_near_span`
  kSkip = 128,    // never sent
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
  int flags;
};

// What a tile's live tokens have in common.
struct Survey {
  Span range;       // holds every interval
  Span clean;       // steps in here need no look at the plan
  Span full;        // every row of the tile sees all of it, if the intervals decide
  Span tags, alts;  // hold every tag, unless the tile is solid
  bool solid;
};

template <class S>
struct Feed {
  static constexpr int Parts = S::kParts, N = S::kBlockN;
  // A step's record needs no barrier of its own: it arrives with the step's first stage, and is overwritten only after
  // the producer has waited for a later stage to be released.
  static constexpr int kRecords = 8;
  static_assert(S::kStages + 3 <= kRecords);

  Mailbox<Tile<Parts>> tiles;
  Step<N> steps[kRecords];
  // The producer's own, kept here as it has few registers.
  Survey survey;
  int next_index;

  DEVICE const Step<N>& record(unsigned n) const { return steps[n % kRecords]; }

  // For consumers, once the step's first stage is full.
  DEVICE HeldStep<N> step(unsigned n) const { return {&record(n), uniform(record(n).flags)}; }

  // Whether any row in one part of a tile may see the step.
  DEVICE static bool concerns(const Tile<Parts>& tile, int part, const HeldStep<N>& step) {
    return Parts == 1 || !(step.flags & kPartial) || hw::any(tile.ranges[part].meets(step.record->first, N));
  }

  // `loader` starts the loads: `begin_tile(n, place, has_steps)` and `step(n, place)`.
  template <class Loader>
  DEVICE void produce(const Schedule& schedule, const PlanView& plan, Loader loader, int other_near_span = INT_MAX) {
    unsigned sent_tiles = 0, sent_steps = 0;
    int index = uniform(schedule.is_chosen(plan) ? hw::block_index() : schedule.items);
    while (index < schedule.items) {
      keep_uniform(sent_tiles, sent_steps);
      const int drawn = schedule.draw();  // early, to hide the atomic's latency
      Tile<Parts>& tile = tiles.draft(sent_tiles);
      const Item& item = tile.item;
      store_once(tile.item, schedule.item(index, plan));
      if (lane() == 0) next_index = drawn;
      if (take_survey(schedule, plan, tile)) {
        // A step is sent once the next has been found, so that it can be marked as the last.
        bool found = false;
        for (int first = uniform(survey.range.lo);; first += N) {
          const bool ended = hw::any(first >= survey.range.hi);
          if (!ended && !describe(schedule, plan, item, first, other_near_span, sent_steps + found)) continue;
          if (found) {
            if (ended && hw::elect()) steps[sent_steps % kRecords].flags |= kLast;
            hw::sync_warp();
            loader.step(sent_steps++, item.place);
          } else {
            if (hw::elect()) tile.state = ended ? kNoSteps : kHasSteps;
            tiles.send(sent_tiles);
            loader.begin_tile(sent_tiles++, item.place, !ended);
          }
          if (ended) break;
          found = true;
        }
      }
      hw::sync_warp();
      index = uniform(next_index);
    }
    Tile<Parts>& stop = tiles.draft(sent_tiles);
    if (hw::elect()) stop.state = kStop;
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
    const int start = uniform(item.place.token);
    const int* intervals = plan.intervals(uniform(item.plan_row));
    Span full = {0, INT_MAX};
    bool solid = true, gapless = true, ours = false;
#pragma unroll 1
    for (int part = 0, first = start; part < Parts; ++part, first += schedule.part_tokens) {
      const int end = min(first + schedule.part_tokens, plan.own_length);
      Span part_range = Span::none();
#pragma unroll 1
      for (int from = first; from < end; from += kWarp) {
        const int token = min(from + lane(), end - 1);  // lanes past the end read the last token again
        const Span whole = plan.whole_span(intervals, token), span = plan.if_near(whole);
        ours |= whole.length() <= plan.near_span;
        full = {max(full.lo, span.lo), min(full.hi, span.hi)};
        part_range = part_range.hull(span);
        if (plan.fields > kTag) {
          const Span before = plan.if_near(plan.whole_span(intervals, max(token - 1, start)));
          const bool is_solid = hw::read(intervals + kSolid * plan.own_length + token);
          solid &= span.empty() || is_solid;
          gapless &= span.empty() || (!before.empty() && span.lo <= before.hi && before.lo <= span.hi);
        }
      }
      store_once(tile.ranges[part], part_range.warp_hull());
    }

    constexpr Span kAll = {0, INT_MAX};
    Span range = Span::none();
#pragma unroll
    for (const Span& part_range : tile.ranges) range = range.hull(part_range);
    full = {hw::warp_max(full.lo), hw::warp_min(full.hi)};
    Survey found = {schedule.split_range(range, item.split, N), {0, 0}, full, kAll, kAll, !hw::any(!solid)};
    if (!plan.own) {
      found.clean = kAll;
    } else if (found.solid) {  // solid intervals that leave no gap hold no dead token
      found.clean = hw::any(!gapless) ? full : range;
    } else {
      found.tags = tag_hull(schedule, plan, item, kTag);
      found.alts = plan.fields > kAlt ? tag_hull(schedule, plan, item, kAlt) : found.tags;
    }
    if (start + schedule.tile_tokens > plan.own_length) found.full = {0, 0};  // rows past the end see nothing
    store_once(survey, found);
    return hw::any(ours);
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

  // Writes the record of step `n`. False if no row sees the step.
  DEVICE bool describe(const Schedule& schedule, const PlanView& plan, const Item& item, int first, int other_near_span,
                       unsigned n) {
    Step<N>& step = steps[n % kRecords];
    int flags = hw::any(survey.clean.covers(first, N)) ? 0 : classify(schedule, plan, item, first, step);
    if (flags & kSkip) return false;
    if (flags || !survey.full.covers(first, N)) flags |= kPartial;
    if (other_near_span != INT_MAX && has_far(plan, item.plan_row, first, other_near_span)) flags |= kHasFar;
    if (hw::elect()) step.first = first, step.flags = flags;
    return true;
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
      if (!solid && hw::any(exists && !matches)) flags |= kTestColumns;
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
    if (!hw::any(any & kCellAny)) return kSkip;
    return hw::any(!all) ? kTestBits : 0;
  }

  DEVICE static bool has_far(const PlanView& plan, int row, int first, int near_span) {
    bool far = false;
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w)
      far |= plan.other_span_length(row, min(first + w * 32 + lane(), plan.other_length - 1)) > near_span;
    return hw::any(far);
  }
};

}  // namespace attnmask
