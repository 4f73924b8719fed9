// The forward pass. A tile of (token, head) query rows stays put while keys and values stream past.
#pragma once
#include "parts/mask.cuh"
#include "parts/softmax.cuh"

namespace attnmask {

struct ForwardParams {
  hw::TensorMap q, k, v, out;
  Schedule schedule;
  PlanView plan;
  Scoring scoring;
  Stats stats;
  const float* sinks;
  float* partial_out;
  float2* partial_stats;  // (top, sum)
  int group_size, value_dim;
};

template <class T, class S>
struct ForwardBlock {
  using Params = ForwardParams;
  static_assert(S::kParts == S::kGroups);
  static constexpr int N = S::kStep;

  Matrix<kPartRows, S::kDim> q[S::kTileSlots][S::kParts];
  Matrix<N, S::kDim> k[S::kStepSlots];
  Matrix<N, S::kValueDim> v[S::kStepSlots];
  StagingRing<S::kTileSlots> q_ring;
  Ring<S::kStepSlots> k_ring, v_ring;
  Feed<S::kParts, N> feed;

  DEVICE void init() {
    q_ring.init(S::kGroups);
    k_ring.init(S::kGroups);
    v_ring.init(S::kGroups);
    feed.init(S::kGroups);
  }

  // Values are used one step after their keys, so they are loaded one step later too.
  struct Loader {
    ForwardBlock& block;
    const Params& p;
    unsigned tiles = 0, steps = 0;
    int kv_head = 0, late_values = -1;

    DEVICE void begin_tile(Place tile, bool has_steps) {
      kv_head = unsigned(tile.head) / p.group_size;
      if (lane() == 0) {
        const int rows = S::kParts * p.schedule.part_tokens * p.schedule.pack;
        uint64_t* done = block.q_ring.claim(tiles, has_steps ? rows * S::kDim * 2 : 0);
        for (int part = 0; has_steps && part < S::kParts; ++part)
          block.q[tiles % S::kTileSlots][part].load(p.q, p.schedule.part_place(tile, part), done);
      }
      ++tiles;
    }
    DEVICE void step(Place tile, int first) {
      if (lane() == 0)
        block.k[steps % S::kStepSlots].load(p.k, {tile.batch, kv_head, first}, block.k_ring.claim(steps, sizeof k[0]));
      end_tile(tile);
      late_values = first;
      ++steps;
    }
    DEVICE void end_tile(Place tile) {
      if (lane() == 0 && late_values >= 0)
        block.v[(steps - 1) % S::kStepSlots].load(p.v, {tile.batch, kv_head, late_values},
                                                  block.v_ring.claim(steps - 1, sizeof v[0]));
      late_values = -1;
    }
  };

  DEVICE void produce(const Params& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}); }

  // Warpgroups take the tensor cores in turn, so that one's softmax overlaps the next one's products.
  DEVICE static void take_turn(int group) {
    if constexpr (S::kGroups > 1) hw::barrier_sync(kTurn + group, 2 * kWarpgroup);
  }
  DEVICE static void pass_turn(int group) {
    if constexpr (S::kGroups > 1) hw::barrier_arrive(kTurn + (group + 1) % S::kGroups, 2 * kWarpgroup);
  }

  DEVICE void consume(const Params& p, int group) {
    if (group == S::kGroups - 1) pass_turn(group);
    unsigned message = 0, step = 0;  // positions in the feed, and in the rings of k and v
    auto has_step = [&] { return !uniform(feed.steps.receive(message).flags & kEnd); };

    for (unsigned tile = 0; uniform(feed.tiles.receive(tile).item.place.batch) >= 0; ++tile) {
      const Item& item = feed.tiles[tile].item;
      const RowMask mask(p.schedule, p.plan, item, group);
      auto& queries = q[tile % S::kTileSlots][group];
      OnlineSoftmax softmax;
      float out[S::kValueDim / 2] = {}, scores[N / 2];
      uint32_t weights[N / 4];

      auto start_scores = [&] { start_dots<T>(scores, queries, k[step % S::kStepSlots]); };
      auto weigh_scores = [&] {
        k_ring.release(step);
        p.scoring.to_scores(scores);
        mask.apply(scores, feed.steps[message], p.plan, item);
        softmax.to_weights(scores, p.scoring);
      };
      auto start_previous_values = [&] {
        auto& values = v[(step - 1) % S::kStepSlots];
        v_ring.wait(step - 1);
        clear_dead(feed.steps[message - 1], group, values);
        start_weighted_sum<T>(out, weights, values);
      };
      auto finish_previous_values = [&] {
        finish_products<0>(out, weights);
        v_ring.release(step - 1);
        feed.steps.release(message - 1);
      };

      q_ring.wait(tile);
      if (has_step()) {
        k_ring.wait(step);
        start_scores();
        q_ring.tile_under_way(tile);
        finish_products<0>(scores);
        weigh_scores();
        narrow<T>(weights, scores);
        for (++message, ++step; has_step(); ++message, ++step) {
          k_ring.wait(step);
          take_turn(group);
          start_scores();
          start_previous_values();
          pass_turn(group);
          finish_products<1>(scores);
          weigh_scores();
          finish_previous_values();
          narrow<T>(weights, scores);
          softmax.rescale(out);
        }
        start_previous_values();
        finish_previous_values();
      } else {
        q_ring.tile_under_way(tile);
      }
      feed.steps.release(message++);

      if (p.schedule.splits > 1) write_partial(p, item, group, softmax, out);
      else write_result(p, item, group, softmax, out, queries);
      feed.tiles.release(tile);
      q_ring.tile_done(tile);
    }
    hw::wait_copies_out();
  }

  DEVICE static void write_result(const Params& p, const Item& item, int group, const OnlineSoftmax& softmax,
                                  const float (&out)[S::kValueDim / 2], Matrix<kPartRows, S::kDim>& staging) {
    float normalizer[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = p.schedule.row_place(item.place, group, r, p.plan.own_length);
      const RowResult result(softmax.top[r], row_sum(softmax.sum[r]), p.scoring.unit,
                             p.sinks ? p.sinks + row.head : nullptr);
      if (row.token >= 0 && lane() % 4 == 0) result.write(p.stats, row);
      normalizer[r] = result.normalizer;
    }
    staging.template store<S::kValueDim>(p.out, p.schedule.part_place(item.place, group), group, [&](int i) {
      const float factor = normalizer[i % 2];
      return factor == 0 ? 0 : hw::pack<T>(out[2 * i] * factor, out[2 * i + 1] * factor);
    });
  }

  DEVICE static void write_partial(const Params& p, const Item& item, int group, const OnlineSoftmax& softmax,
                                   const float (&out)[S::kValueDim / 2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = p.schedule.row_place(item.place, group, r, p.plan.own_length);
      const float sum = row_sum(softmax.sum[r]);
      if (row.token < 0) continue;
      const int64_t index = p.stats.rows(row, item.split);
      if (lane() % 4 == 0) hw::write(p.partial_stats + index, float2{softmax.top[r], sum});
      write_wide_row(p.partial_out + index * p.value_dim, p.value_dim, out, r);
    }
  }
};

}  // namespace attnmask
