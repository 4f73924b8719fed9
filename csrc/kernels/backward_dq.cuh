// dq of the queries whose intervals are short. A tile of query rows stays put while keys and values stream past,
// so dq is summed in registers and written once. backward_dkv.cuh serves the far queries.
#pragma once
#include "parts/mask.cuh"
#include "parts/softmax.cuh"
#include "parts/stationary.cuh"

namespace attnmask {

struct DqParams {
  hw::TensorMap q, k, v, grad_out, dq;
  Schedule schedule;
  PlanView plan;
  Scoring scoring;
  Stats stats;
  const float* delta;
  int group_size;
  float scale;
};

template <class T, class S>
struct DqBlock {
  using Params = DqParams;
  static_assert(S::kParts == S::kGroups && S::kDim == S::kValueDim);
  static constexpr int N = S::kStep, D = S::kDim;

  Matrix<kPartRows, D> q[S::kTileSlots][S::kParts], grad_out[S::kTileSlots][S::kParts];
  Matrix<N, D> k[S::kStepSlots], v[S::kStepSlots];
  TileRing<S::kTileSlots> tile_ring;
  Ring<S::kStepSlots> step_ring;
  Feed<S::kParts, N> feed;

  DEVICE void init() {
    tile_ring.init(S::kGroups);
    step_ring.init(S::kGroups);
    feed.init(S::kGroups);
  }

  struct Loader {
    DqBlock& block;
    const Params& p;
    unsigned steps = 0;
    int kv_head = 0;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      kv_head = unsigned(tile.head) / p.group_size;
      block.tile_ring.load(n, p.schedule, tile, has_steps, TileSource(block.q, p.q),
                           TileSource(block.grad_out, p.grad_out));
    }
    DEVICE void step(Place tile, int first) {
      block.step_ring.fill(steps, sizeof k[0] + sizeof v[0], [&](uint64_t* done) {
        block.k[steps % S::kStepSlots].load(p.k, {tile.batch, kv_head, first}, done);
        block.v[steps % S::kStepSlots].load(p.v, {tile.batch, kv_head, first}, done);
      });
      ++steps;
    }
    DEVICE void end_tile(Place) {}
  };

  DEVICE void produce(const Params& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}); }

  DEVICE void consume(const Params& p, int group) {
    unsigned message = 0, step = 0;  // positions in the feed, and in the ring of k and v

    for (unsigned tile = 0; feed.receive_tile(tile); ++tile) {
      keep_uniform(tile, message, step);
      const RowMask mask(p.schedule, p.plan, feed.tiles[tile].item, group);
      QueryTerms terms[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const Place row = mask.place(r);
        if (row.token >= 0) terms[r] = QueryTerms::read(p.stats, p.delta, row);
      }
      auto& queries = q[tile % S::kTileSlots][group];
      float dq[D / 2] = {};
      tile_ring.wait(tile);
      tile_ring.tile_under_way(tile);

      for (HeldStep<N> held; feed.receive_step(message, held); ++message, ++step) {
        auto &keys = k[step % S::kStepSlots], &values = v[step % S::kStepSlots];
        step_ring.wait(step);
        if (feed.concerns(tile, group, held)) {
          float scores[N / 2], grads[N / 2];
          uint32_t narrow_grads[N / 4];
          clear_dead(held, group, keys, values);
          start_dots<T>(scores, queries, keys);
          start_dots<T>(grads, grad_out[tile % S::kTileSlots][group], values);
          finish_products<1>(scores);
          p.scoring.to_scores(scores);
          mask.apply(scores, held);
          softmax_backward(scores, grads, p.scoring, [&](int e) { return terms[row_of(e)]; });
          narrow<T>(narrow_grads, grads);
          start_weighted_sum<T>(dq, narrow_grads, keys);
          finish_products<0>(dq, narrow_grads);
        }
        step_ring.release(step);
        feed.steps.release(message);
      }
      feed.steps.release(message++);

      // A dead row may have turned NaN. Far rows get zeros too, which `finish_backward` overwrites.
      queries.template store<D>(p.dq, mask.part_place(), group, [&](int i) {
        return mask.is_dead(i % 2) ? 0 : hw::pack<T>(dq[2 * i] * p.scale, dq[2 * i + 1] * p.scale);
      });
      feed.tiles.release(tile);
      tile_ring.tile_done(tile);
    }
    hw::wait_copies_out();
  }
};

}  // namespace attnmask
