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

  DEVICE void init(int groups) {
    tiles.init(groups);
    steps.init(groups);
  }

  // `loader` starts the copies: `begin_tile(place, has_steps)`, `step(place, first)` and `end_tile(place)`.
  template <class Loader>
  DEVICE void produce(const Schedule& schedule, const PlanView& plan, Loader loader, int other_reach = INT_MAX) {
    unsigned sent_tiles = 0, sent_steps = 0;
    int index = schedule.is_chosen(plan) ? hw::block_index() : schedule.items;
    while (index < schedule.items) {
      const Item item = schedule.item(index, plan);
      const int next = schedule.draw();  // early, to hide the atomic's latency
      Tile<Parts>& tile = tiles.draft(sent_tiles);
      Survey survey;
      if (take_survey(schedule, plan, item, tile, survey)) {
        tiles.send(sent_tiles++);
        loader.begin_tile(item.place, !survey.range.empty());
        for (int first = survey.range.lo; first < survey.range.hi; first += N) {
          Step<N>& step = steps.draft(sent_steps);
          int flags = survey.clean.covers(first, N) ? 0 : classify(schedule, plan, item, survey, first, step);
          if (flags & kSkip) continue;
          if (other_reach != INT_MAX && has_far(plan, item.plan_row, first, other_reach)) flags |= kHasFar;
          if (lane() == 0) step.first = first, step.flags = flags;
          steps.send(sent_steps++);
          loader.step(item.place, first);
        }
        Step<N>& end = steps.draft(sent_steps);
        if (lane() == 0) end.flags = kEnd;
        steps.send(sent_steps++);
        loader.end_tile(item.place);
      }
      index = uniform(next);
    }
    Tile<Parts>& stop = tiles.draft(sent_tiles);
    if (lane() == 0) stop.item.place.batch = -1;
    tiles.send(sent_tiles);
  }

 private:
  // Fills in `tile` and `survey`. False if all of the tile's tokens are another kernel's.
  DEVICE static bool take_survey(const Schedule& schedule, const PlanView& plan, const Item& item, Tile<Parts>& tile,
                                 Survey& survey) {
    const int row = item.plan_row;
    Span range = Span::none(), common = {0, INT_MAX};
    bool solid = true, ours = false;
#pragma unroll 1
    for (int part = 0; part < Parts; ++part) {
      const int first = item.place.token + part * schedule.part_tokens;
      Span part_range = Span::none();
#pragma unroll
      for (int half = 0; half < kPartRows / kWarp; ++half) {
        const int offset = half * kWarp + lane(), token = first + offset;
        if (offset >= schedule.part_tokens || token >= plan.own_length) continue;
        const Span span = plan.whole_span(row, token);
        const bool is_solid = plan.fields <= kSolid || plan.own_field(row, kSolid, token);
        if (span.length() > plan.reach) continue;
        ours = true;
        if (span.empty()) continue;
        solid &= is_solid;
        part_range = part_range.hull(span);
        common = {max(common.lo, span.lo), min(common.hi, span.hi)};
      }
      part_range = part_range.warp_hull();
      if (lane() == 0) tile.ranges[part] = part_range;
      range = range.hull(part_range);
    }
    if (lane() == 0) tile.item = item;

    survey.solid = !hw::ballot(!solid);
    survey.range = schedule.share(range, item.split, N);
    if (!plan.own) survey.clean = {0, INT_MAX};
    else if (plan.fields <= kTag) survey.clean = range;  // such plans have no dead token inside a range
    else if (survey.solid) survey.clean = {hw::warp_max(common.lo), hw::warp_min(common.hi)};
    else survey.clean = {0, 0};

    survey.tags = survey.alts = {0, INT_MAX};
    if (!survey.solid) {
      survey.tags = tag_hull(schedule, plan, item, kTag);
      survey.alts = plan.fields > kAlt ? tag_hull(schedule, plan, item, kAlt) : survey.tags;
    }
    return hw::ballot(ours);
  }

  DEVICE static Span tag_hull(const Schedule& schedule, const PlanView& plan, const Item& item, Field field) {
    const int end = min(item.place.token + schedule.tile_tokens, plan.own_length);
    Span hull = Span::none();
#pragma unroll 1
    for (int token = item.place.token + lane(); token < end; token += kWarp) {
      const int tag = plan.own_field(item.plan_row, field, token);
      if (tag != kDeadTag) hull = hull.hull({tag, tag + 1});
    }
    return hull.warp_hull();
  }

  // Returns a step's flags, and writes its `visible` and `dead`.
  DEVICE static int classify(const Schedule& schedule, const PlanView& plan, const Item& item, const Survey& survey,
                             int first, Step<N>& step) {
    int flags = 0;
    if (!survey.solid) {
      if (plan.bits) flags = classify_cells(schedule, plan, item, first);
      else if (survey.tags.length() > 1 || survey.alts.length() > 1) flags = kTestTags;
      if (flags & kSkip) return kSkip;
    }
    const int count = min(N, plan.other_length - first);
    int tags[Step<N>::kWords];
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w)
      tags[w] = w * 32 + lane() < count ? plan.other_tag(item.plan_row, first + w * 32 + lane()) : kDeadTag;

    bool any_visible = false;
#pragma unroll
    for (int w = 0; w < Step<N>::kWords; ++w) {
      const bool exists = w * 32 + lane() < count, live = tags[w] != kDeadTag;
      bool matches = survey.tags.holds(tags[w]);
      if (plan.fields > kAlt && live && !matches)
        matches = survey.alts.holds(plan.other_field(item.plan_row, kAlt, first + w * 32 + lane()));
      const uint32_t visible = hw::ballot(matches), dead = hw::ballot(exists && !live);
      if (lane() == 0) step.visible[w] = visible, step.dead[w] = dead;
      any_visible |= visible != 0;
      if (dead) flags |= kHasDead;
      if (!survey.solid && hw::ballot(exists && !matches)) flags |= kTestColumns;
    }
    return any_visible ? flags : kSkip;
  }

  DEVICE static int classify_cells(const Schedule& schedule, const PlanView& plan, const Item& item, int first) {
    static_assert(Step<N>::kWords < 8, "eight lanes cover the cells that a step touches");
    const int last_own = (min(item.place.token + schedule.tile_tokens, plan.own_length) - 1) / 32;
    const int other = first / 32 + lane() % 8, last_other = (min(first + N, plan.other_length) - 1) / 32;
    int any = 0, all = kCellAll;
#pragma unroll 1
    for (int own = item.place.token / 32 + lane() / 8; own <= last_own && other <= last_other; own += kWarp / 8) {
      const int cell = plan.cell(item.plan_row, own, other);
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
