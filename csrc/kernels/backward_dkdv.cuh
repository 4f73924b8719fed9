// dk and dv. A tile of keys stays put while the queries of each head of its group stream past, so scores are
// transposed here. A step that holds a far query also adds its share of dq into an fp32 buffer.
#pragma once
#include "kernels/backward.cuh"

namespace attnmask {

struct KeyGradient {
  hw::TensorMap map;
  float* partial;  // where a split writes instead
  int dim;         // 0 if this gradient is not wanted
};

struct DkdvParams : BackwardParams {
  hw::TensorMap wide_dq;
  KeyGradient dk, dv;
  RowIndex key_rows;
  float scale;
  int near_span;
};

// What each stage holds of its queries' records. The other two fields are seldom needed, and stay in global memory.
template <int N>
struct StagedRecords {
  float2 delta[N / 2], shift[N / 2];
  const QueryRecord* first;
  int count, delicate;
};

// The records of one thread's columns. Elements are asked for in order, and each four share one load.
template <int N>
struct ColumnRecords {
  const StagedRecords<N>& staged;
  bool delicate = uniform(staged.delicate);
  int first_pair;
  float2 loaded;

  DEVICE float delta(int e) { return of(staged.delta, e); }
  DEVICE float shift(int e) { return of(staged.shift, e); }
  DEVICE float base(int e) const { return hw::read(&whole(e)->base); }
  DEVICE float keep(int e) const { return isnan(hw::read(&whole(e)->lone_delta)); }

 private:
  DEVICE float of(const float2* field, int e) {
    if (e % 16 == 0) first_pair = lane() % 4;
    if (e % 4 == 0) loaded = hw::load_shared(field + first_pair + e);
    return e % 2 ? loaded.y : loaded.x;
  }
  DEVICE const QueryRecord* whole(int e) const { return staged.first + min(Fragment().column(e), staged.count - 1); }
};

// Where the warpgroups exchange the logits' gradients, to compute one 64 x 64 piece of dq each.
template <class S, bool Present>
struct DqExchange {
  static_assert(S::kBlockN / 64 * ceil_div(S::kDim, 64) == S::kGroups);
  Matrix<kPartRows, S::kBlockN> grads[S::kGroups][S::kParts];  // twice, where one warpgroup may be ahead of the other
  Addend pieces[S::kGroups];
};

template <class S>
struct DqExchange<S, false> {};

template <class T, class S>
struct DkdvBlock;

template <class T, class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksPerSm) void attnmask_bwd_dkdv(
    const __grid_constant__ DkdvParams p) {
  run_block<DkdvBlock<T, S>, S>(p);
}

template <class T, class S>
struct DkdvBlock {
  static_assert(S::kDim == S::kValueDim && S::kBlockN % kWarp == 0);
  static constexpr int N = S::kBlockN, D = S::kDim;
  // dk and dv of a wide head exceed one warpgroup's registers. Two then share 64 keys, and dq is left alone.
  static constexpr bool kSharedKeys = S::kGroups > S::kParts;

  Matrix<kPartRows, D> k[S::kTileStages][S::kParts], v[S::kTileStages][S::kParts];
  Matrix<N, D> q[S::kStages], grad_out[S::kStages];
  DqExchange<S, !kSharedKeys> exchange;
  StagedRecords<N> records[S::kStages];
  TilePipeline<S::kTileStages> tile_pipeline;
  Pipeline<S::kStages> pipeline;
  Feed<S> feed;

  static auto kernel() { return attnmask_bwd_dkdv<T, S>; }

  DEVICE void init() { pipeline.init(S::kGroups); }

  struct Loader {
    DkdvBlock& block;
    const DkdvParams& p;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      block.tile_pipeline.load(n, p.schedule, tile, has_steps, TileSource(block.k, p.k), TileSource(block.v, p.v));
    }
    DEVICE void step(unsigned n, const Place& tile) {
#pragma unroll 1
      for (int head = 0; head < p.group_size; ++head)
        load(n * p.group_size + head, {tile.batch, tile.head * p.group_size + head, block.feed.record(n).first});
    }

    DEVICE void load(unsigned n, Place from) {
      const int own = lane(), count = p.plan.other_length - from.token, stage = n % S::kStages;
      const QueryRecord* first = p.records + p.query_rows(from);
      QueryRecord fetched[N / kWarp];  // before the wait, which hides their latency
#pragma unroll
      for (int i = 0; i < N / kWarp; ++i)
        if (i * kWarp + own < count) fetched[i] = QueryRecord::read(first + i * kWarp + own);
      const bool delicate = QueryRecord::settle(fetched);
      block.pipeline.wait_empty(n);
      StagedRecords<N>& staged = block.records[stage];
#pragma unroll
      for (int i = 0; i < N / kWarp; ++i) {
        reinterpret_cast<float*>(staged.delta)[i * kWarp + own] = fetched[i].delta;
        reinterpret_cast<float*>(staged.shift)[i * kWarp + own] = fetched[i].shift;
      }
      if (hw::elect()) staged.first = first, staged.count = count, staged.delicate = delicate;
      block.pipeline.fill(n, sizeof q[0] + sizeof grad_out[0], [&](uint64_t* done) {
        block.q[stage].load(p.q, from, done);
        block.grad_out[stage].load(p.grad_out, from, done);
      });
    }
  };

  DEVICE void produce(const DkdvParams& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}, p.near_span); }

  DEVICE void consume(const DkdvParams& p, int group) {
    if constexpr (!kSharedKeys) consume_as<true, true>(p, group, group);
    else if (group == 0) consume_as<true, false>(p, group, 0);
    else consume_as<false, true>(p, group, 0);
  }

  DEVICE static void sync_consumers() { hw::barrier_sync(kAllConsumers, S::kGroups * kWarpgroup); }

  template <bool WithDk, bool WithDv>
  DEVICE void consume_as(const DkdvParams& p, int group, int part) {
    unsigned step = 0, exchanges = 0;

    consume_tiles(*this, [&](unsigned n, const auto& tile, bool more) {
      keep_uniform(step, exchanges);
      const Place& place = tile.item.place;
      const RowMask mask(p.schedule, p.plan, tile.item, part);
      const Side<kPartRows, D> keys = {k[n % S::kTileStages][part], v[n % S::kTileStages][part]};
      [[maybe_unused]] float dk[D / 2] = {}, dv[D / 2] = {};
      mask.clear_dead_rows(group, keys.for_scores, keys.for_grads);
      tile_pipeline.tile_under_way(n);

      for (; more; ++step) {
        pipeline.wait(step * p.group_size);  // a step takes a stage for each head
        const HeldStep<N> held = feed.step(step);
        more = !(held.flags & kLast);
        const bool adds_dq = !kSharedKeys && held.flags & kHasFar;
        bool is_needed = adds_dq || feed.concerns(tile, part, held);
        if constexpr (S::kParts == 1) is_needed = uniform(is_needed);  // where it sees a constant, ptxas spills
#pragma unroll 1
        for (int head = 0; head < p.group_size; pipeline.release(step * p.group_size + head++)) {
          const unsigned stage = step * p.group_size + head;
          pipeline.wait(stage);
          if (!is_needed) continue;
          const Side<N, D> queries = {q[stage % S::kStages], grad_out[stage % S::kStages]};
          float scores[N / 2], grads[N / 2];
          [[maybe_unused]] uint32_t weights[N / 4], narrow_grads[N / 4];
          ColumnRecords<N> columns = {records[stage % S::kStages]};
          pair_gradients<T, WithDk>(scores, grads, keys, queries, columns, p.scoring, mask, held, group);
          if constexpr (WithDv) narrow<T>(weights, scores);
          if constexpr (WithDk) narrow<T>(narrow_grads, grads);

          if (!adds_dq) {
            if constexpr (WithDv) start_weighted_sum<T>(dv, weights, queries.for_grads);
            if constexpr (WithDk) start_weighted_sum<T>(dk, narrow_grads, queries.for_scores);
            if constexpr (WithDv) finish_products<0>(dv, weights);
            if constexpr (WithDk) finish_products<0>(dk, narrow_grads);
          } else if constexpr (!kSharedKeys) {
            // dq needs both warpgroups' gradients. Its product goes between the others, which hide the exchange.
            auto& all_grads = exchange.grads[exchanges++ % S::kGroups];
            const int token_panel = N > 64 ? group : 0, dim_panel = D > 64 ? group : 0;
            float dq[32];
            all_grads[part].template stage<N>([&](int i) { return narrow_grads[i]; });
            start_weighted_sum<T>(dv, weights, queries.for_grads);
            hw::tma_wait_stores();  // frees this group's piece
            hw::fence_async();
            sync_consumers();
            start_transposed_sum<T>(dq, all_grads, token_panel, k[n % S::kTileStages], dim_panel);
            start_weighted_sum<T>(dk, narrow_grads, queries.for_scores);
            finish_products<1>(dv, weights, dq);
            exchange.pieces[group].add(dq, p.wide_dq, dim_panel * 64, group, [&] {
              return Place{place.batch, place.head * p.group_size + head, held.record->first + token_panel * 64};
            });
            finish_products<0>(dk, narrow_grads);
          }
        }
      }

      sync_consumers();  // dk now leaves through the keys' stage, and the other warpgroup may have been reading that
      if constexpr (WithDk) write_gradient(p, p.dk, mask, group, dk, p.scale, keys.for_scores);
      if constexpr (WithDv) write_gradient(p, p.dv, mask, group, dv, 1, keys.for_grads);
    });
  }

  DEVICE static void write_gradient(const DkdvParams& p, const KeyGradient& to, const RowMask& mask, int group,
                                    const float (&sums)[D / 2], float scale, Matrix<kPartRows, D>& staging) {
    if (to.dim == 0) return;
    if (!to.partial) {
      staging.template store<D>(to.map, mask.part_place(), group,
                                [&](int i) { return hw::pack<T>(sums[2 * i] * scale, sums[2 * i + 1] * scale); });
      return;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(Fragment().row(r));
      if (row.token >= 0) write_wide_row(to.partial + p.key_rows(row, mask.item.split) * to.dim, to.dim, sums, r);
    }
  }
};

}  // namespace attnmask
