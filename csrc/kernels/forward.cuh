// The forward pass. A tile of (token, head) query rows stays put while keys and values stream past.
#pragma once
#include "parts/mask.cuh"
#include "parts/residual.cuh"
#include "parts/softmax.cuh"
#include "parts/stationary.cuh"

namespace attnmask {

struct ForwardParams {
  hw::TensorMap q, k, v, out;
  Schedule schedule;
  PlanView plan;
  Scoring scoring;
  Stats stats;
  const float* sinks;
  uint16_t* residual;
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
  TileRing<S::kTileSlots> q_ring;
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
    unsigned steps = 0;
    int kv_head = 0, late_values = -1;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      kv_head = unsigned(tile.head) / p.group_size;
      block.q_ring.load(n, p.schedule, tile, has_steps, TileSource(block.q, p.q));
    }
    DEVICE void step(Place tile, int first) {
      block.k_ring.fill(steps, sizeof k[0], [&](uint64_t* done) {
        block.k[steps % S::kStepSlots].load(p.k, {tile.batch, kv_head, first}, done);
      });
      end_tile(tile);
      late_values = first;
      ++steps;
    }
    DEVICE void end_tile(Place tile) {
      if (late_values < 0) return;
      block.v_ring.fill(steps - 1, sizeof v[0], [&](uint64_t* done) {
        block.v[(steps - 1) % S::kStepSlots].load(p.v, {tile.batch, kv_head, late_values}, done);
      });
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

    for (unsigned tile = 0; feed.receive_tile(tile); ++tile) {
      keep_uniform(tile, message, step);
      const RowMask mask(p.schedule, p.plan, feed.tiles[tile].item, group);
      auto& queries = q[tile % S::kTileSlots][group];
      OnlineSoftmax softmax;
      HeldStep<N> current, previous;
      float out[S::kValueDim / 2] = {}, scores[N / 2], normalizer[2];
      uint32_t weights[N / 4];

      auto advance = [&] {
        previous = current;
        ++step;
        return feed.receive_step(++message, current);
      };
      auto start_scores = [&] { start_dots<T>(scores, queries, k[step % S::kStepSlots]); };
      auto weigh_scores = [&] {
        k_ring.release(step);
        p.scoring.to_scores(scores);
        mask.apply(scores, current);
        softmax.to_weights(scores, p.scoring);
      };
      auto start_previous_values = [&] {
        auto& values = v[(step - 1) % S::kStepSlots];
        v_ring.wait(step - 1);
        clear_dead(previous, group, values);
        start_weighted_sum<T>(out, weights, values);
      };
      auto finish_values = [&](int steps_ago) {
        finish_products<0>(out, weights);
        v_ring.release(step - steps_ago);
        feed.steps.release(message - steps_ago);
      };

      q_ring.wait(tile);
      if (feed.receive_step(message, current)) {
        k_ring.wait(step);
        start_scores();
        q_ring.tile_under_way(tile);
        finish_products<0>(scores);
        weigh_scores();
        narrow<T>(weights, scores);
        for (bool more = advance(); more;) {
          k_ring.wait(step);
          take_turn(group);
          start_scores();
          start_previous_values();
          pass_turn(group);
          finish_products<1>(scores);
          weigh_scores();
          // The wait for the next step also stops ptxas from moving the wait for the product above the softmax.
          hw::pin(scores);
          more = advance();
          finish_values(2);
          narrow<T>(weights, scores);
          softmax.rescale(out);
        }
        start_previous_values();
        write_statistics(p, mask, softmax, normalizer);
        finish_values(1);
      } else {
        q_ring.tile_under_way(tile);
        write_statistics(p, mask, softmax, normalizer);
      }
      feed.steps.release(message++);

      if (p.schedule.splits > 1) {
        write_partial(p, mask, out);
      } else {
        if (p.residual) write_residual(p, mask, out, normalizer);
        queries.template store<S::kValueDim>(p.out, mask.part_place(), group, [&](int i) {
          const float factor = normalizer[i % 2];
          return factor == 0 ? 0 : hw::pack<T>(out[2 * i] * factor, out[2 * i + 1] * factor);
        });
      }
      feed.tiles.release(tile);
      q_ring.tile_done(tile);
    }
    hw::wait_copies_out();
  }

  DEVICE static void write_statistics(const Params& p, const RowMask& mask, const OnlineSoftmax& softmax,
                                      float (&normalizer)[2]) {
    const float sums[] = {row_sum(softmax.sum[0]), row_sum(softmax.sum[1])};
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(r);
      const RowResult result(softmax.top[r], sums[r], p.scoring.unit, p.sinks ? p.sinks + row.head : nullptr);
      normalizer[r] = result.normalizer;
      if (row.token < 0 || lane() % 4 != 0) continue;
      if (p.schedule.splits == 1) result.write(p.stats, row);
      else hw::write(p.partial_stats + p.stats.rows(row, mask.item.split), float2{softmax.top[r], sums[r]});
    }
  }

  DEVICE static void write_residual(const Params& p, const RowMask& mask, const float (&out)[S::kValueDim / 2],
                                    const float (&normalizer)[2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(r);
      if (row.token < 0) continue;
      uint16_t* to = p.residual + (p.stats.rows(row) * p.value_dim + Fragment().column(0)) / 2;
#pragma unroll
      for (int e = 2 * r; e < S::kValueDim / 2; e += 4)
        if (e / 4 * 8 < p.value_dim)
          hw::write(to + e / 4 * 4, residuals_of<T>(out[e] * normalizer[r], out[e + 1] * normalizer[r]));
    }
  }

  DEVICE static void write_partial(const Params& p, const RowMask& mask, const float (&out)[S::kValueDim / 2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(r);
      if (row.token < 0) continue;
      write_wide_row(p.partial_out + p.stats.rows(row, mask.item.split) * p.value_dim, p.value_dim, out, r);
    }
  }
};

}  // namespace attnmask
