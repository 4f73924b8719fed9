// dk and dv. A tile of keys stays put while the queries of each head of its group stream past, so scores are
// transposed here. A step that holds a far query also adds its share of dq into an fp32 buffer.
#pragma once
#include "parts/mask.cuh"
#include "parts/softmax.cuh"
#include "parts/stationary.cuh"

namespace attnmask {

struct KeyGradient {
  hw::TensorMap map;
  float* partial;  // where a split writes instead
  int dim;         // 0 if this gradient is not wanted
  float scale;
};

struct DkvParams {
  hw::TensorMap q, k, v, grad_out, wide_dq;
  KeyGradient dk, dv;
  Schedule schedule;
  PlanView plan;
  Scoring scoring;
  Stats stats;
  RowIndex key_rows;
  const float* delta;
  int group_size, reach;
};

// Where the warpgroups exchange the logits' gradients, to compute one 64 x 64 piece of dq each.
template <class S, bool Present>
struct DqExchange {
  static_assert(S::kStep / 64 * ceil_div(S::kDim, 64) == S::kGroups);
  Matrix<kPartRows, S::kStep> grads[2][S::kParts];
  Addend pieces[S::kGroups];
};

template <class S>
struct DqExchange<S, false> {};

template <class T, class S>
struct DkvBlock {
  using Params = DkvParams;
  static_assert(S::kDim == S::kValueDim && S::kStep % kWarp == 0);
  static constexpr int N = S::kStep, D = S::kDim;
  // dk and dv of a wide head exceed one warpgroup's registers. Two then share 64 keys, and dq is left alone.
  static constexpr bool kSharedKeys = S::kGroups > S::kParts;

  Matrix<kPartRows, D> k[S::kTileSlots][S::kParts], v[S::kTileSlots][S::kParts];
  Matrix<N, D> q[S::kStepSlots], grad_out[S::kStepSlots];
  DqExchange<S, !kSharedKeys> exchange;
  struct alignas(8) {
    float top[N], log2_sum[N], delta[N];
  } terms[S::kStepSlots];
  TileRing<S::kTileSlots> tile_ring;
  Ring<S::kStepSlots> step_ring;
  Feed<S::kParts, N> feed;

  DEVICE void init() {
    tile_ring.init(S::kGroups);
    step_ring.init(S::kGroups);
    feed.init(S::kGroups);
  }

  struct Loader {
    DkvBlock& block;
    const Params& p;
    unsigned steps = 0;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      block.tile_ring.load(n, p.schedule, tile, has_steps, TileSource(block.k, p.k), TileSource(block.v, p.v));
    }
    DEVICE void step(Place tile, int first) {
#pragma unroll 1
      for (int head = 0; head < p.group_size; ++head) load({tile.batch, tile.head * p.group_size + head, first});
    }
    DEVICE void end_tile(Place) {}

    DEVICE void load(Place from) {
      const int own = lane();
      QueryTerms fetched[N / kWarp];  // before the wait, which hides their latency
#pragma unroll
      for (int i = 0; i < N / kWarp; ++i) {
        const Place query = {from.batch, from.head, from.token + i * kWarp + own};
        if (query.token < p.plan.other_length) fetched[i] = QueryTerms::read(p.stats, p.delta, query);
      }
      const int slot = steps % S::kStepSlots;
      block.step_ring.wait_empty(steps);
#pragma unroll
      for (int i = 0; i < N / kWarp; ++i) {
        block.terms[slot].top[i * kWarp + own] = fetched[i].top;
        block.terms[slot].log2_sum[i * kWarp + own] = fetched[i].log2_sum;
        block.terms[slot].delta[i * kWarp + own] = fetched[i].delta;
      }
      block.step_ring.fill(steps, sizeof q[0] + sizeof grad_out[0], [&](uint64_t* done) {
        block.q[slot].load(p.q, from, done);
        block.grad_out[slot].load(p.grad_out, from, done);
      });
      ++steps;
    }
  };

  DEVICE void produce(const Params& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}, p.reach); }

  DEVICE void consume(const Params& p, int group) {
    if constexpr (!kSharedKeys) consume_as<true, true>(p, group, group);
    else if (group == 0) consume_as<true, false>(p, group, 0);
    else consume_as<false, true>(p, group, 0);
  }

  DEVICE static void sync_consumers() { hw::barrier_sync(kAllConsumers, S::kGroups * kWarpgroup); }

  template <bool WithDk, bool WithDv>
  DEVICE void consume_as(const Params& p, int group, int part) {
    unsigned message = 0, step = 0, exchanges = 0;  // positions in the feed, the ring of queries, and the exchange

    for (unsigned tile = 0; feed.receive_tile(tile); ++tile) {
      keep_uniform(tile, message, step, exchanges);
      const Item& item = feed.tiles[tile].item;
      const RowMask mask(p.schedule, p.plan, item, part);
      auto &keys = k[tile % S::kTileSlots][part], &values = v[tile % S::kTileSlots][part];
      float dk[D / 2] = {}, dv[D / 2] = {};
      tile_ring.wait(tile);
      mask.clear_dead_rows(group, keys, values);
      tile_ring.tile_under_way(tile);

      for (HeldStep<N> held; feed.receive_step(message, held); ++message) {
        const bool adds_dq = !kSharedKeys && held.flags & kHasFar;
        const bool is_needed = adds_dq || feed.concerns(tile, part, held);
#pragma unroll 1
        for (int head = 0; head < p.group_size; step_ring.release(step++), ++head) {
          step_ring.wait(step);
          if (!is_needed) continue;
          const int slot = step % S::kStepSlots;
          auto terms_of = [&, own = Fragment()](int e) {
            const int column = own.column(e);
            return QueryTerms{terms[slot].top[column], terms[slot].log2_sum[column], terms[slot].delta[column]};
          };
          float scores[N / 2], grads[N / 2];
          uint32_t weights[N / 4], narrow_grads[N / 4];

          clear_dead(held, group, q[slot], grad_out[slot]);
          start_dots<T>(scores, keys, q[slot]);
          if constexpr (WithDk) start_dots<T>(grads, values, grad_out[slot]);
          finish_products<WithDk>(scores);
          p.scoring.to_scores(scores);
          mask.apply(scores, held);
          if constexpr (WithDk) softmax_backward(scores, grads, p.scoring, terms_of);
          else recompute_weights(scores, p.scoring, terms_of);
          if constexpr (WithDv) narrow<T>(weights, scores);
          if constexpr (WithDk) narrow<T>(narrow_grads, grads);

          if (!adds_dq) {
            if constexpr (WithDv) start_weighted_sum<T>(dv, weights, grad_out[slot]);
            if constexpr (WithDk) start_weighted_sum<T>(dk, narrow_grads, q[slot]);
            if constexpr (WithDv) finish_products<0>(dv, weights);
            if constexpr (WithDk) finish_products<0>(dk, narrow_grads);
          } else if constexpr (!kSharedKeys) {
            // dq needs both warpgroups' gradients. Its product goes between the others, which hide the exchange.
            auto& all_grads = exchange.grads[exchanges++ % 2];
            const int token_panel = N > 64 ? group : 0, dim_panel = D > 64 ? group : 0;
            float dq[32];
            all_grads[part].template stage<N>([&](int i) { return narrow_grads[i]; });
            start_weighted_sum<T>(dv, weights, grad_out[slot]);
            hw::wait_copies_out();  // frees this group's piece
            hw::fence_async();
            sync_consumers();
            start_transposed_sum<T>(dq, all_grads, token_panel, k[tile % S::kTileSlots], dim_panel);
            start_weighted_sum<T>(dk, narrow_grads, q[slot]);
            finish_products<1>(dv, weights, dq);
            const Place to = {item.place.batch, item.place.head * p.group_size + head, held.first + token_panel * 64};
            exchange.pieces[group].add(dq, p.wide_dq, to, dim_panel * 64, group);
            finish_products<0>(dk, narrow_grads);
          }
        }
        feed.steps.release(message);
      }
      feed.steps.release(message++);

      sync_consumers();  // the keys now stage dk, and the other warpgroup may have been reading them
      if constexpr (WithDk) write_gradient(p, p.dk, mask, group, dk, keys);
      if constexpr (WithDv) write_gradient(p, p.dv, mask, group, dv, values);
      feed.tiles.release(tile);
      tile_ring.tile_done(tile);
    }
    hw::wait_copies_out();
  }

  DEVICE static void write_gradient(const Params& p, const KeyGradient& to, const RowMask& mask, int group,
                                    const float (&sums)[D / 2], Matrix<kPartRows, D>& staging) {
    if (to.dim == 0) return;
    if (!to.partial) {
      staging.template store<D>(to.map, mask.part_place(), group, [&](int i) {
        return hw::pack<T>(sums[2 * i] * to.scale, sums[2 * i + 1] * to.scale);
      });
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(r);
      if (row.token >= 0) write_wide_row(to.partial + p.key_rows(row, mask.item.split) * to.dim, to.dim, sums, r);
    }
  }
};

}  // namespace attnmask
