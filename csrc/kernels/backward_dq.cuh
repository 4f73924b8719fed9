// dq of the queries whose intervals are short. A tile of query rows stays put while keys and values stream past,
// so dq is summed in registers and written once. backward_dkdv.cuh serves the far queries.
#pragma once
#include "kernels/backward.cuh"

namespace attnmask {

struct DqParams : BackwardParams {
  hw::TensorMap dq;
  float scale;
};

// The records of one thread's two rows.
struct RowRecords {
  QueryRecord rows[2];
  bool delicate;

  DEVICE RowRecords(const BackwardParams& p, const RowMask& mask) {
#pragma unroll
    for (int r = 0; r < 2; ++r)
      if (!mask.is_dead(r)) rows[r] = QueryRecord::read(p.records + p.query_rows(mask.place(Fragment().row(r))));
    delicate = QueryRecord::settle(rows);
  }

  DEVICE float delta(int e) const { return rows[row_of(e)].delta; }
  DEVICE float shift(int e) const { return rows[row_of(e)].shift; }
  DEVICE float base(int e) const { return rows[row_of(e)].base; }
  DEVICE float keep(int e) const { return !rows[row_of(e)].is_lone(); }
};

template <class T, class S>
struct DqBlock;

template <class T, class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksPerSm) void attnmask_bwd_dq(const __grid_constant__ DqParams p) {
  run_block<DqBlock<T, S>, S>(p);
}

template <class T, class S>
struct DqBlock {
  static_assert(S::kParts == S::kGroups && S::kDim == S::kValueDim);
  static constexpr int N = S::kBlockN, D = S::kDim;

  Matrix<kPartRows, D> q[S::kTileStages][S::kParts], grad_out[S::kTileStages][S::kParts];
  Matrix<N, D> k[S::kStages], v[S::kStages];
  TilePipeline<S::kTileStages> tile_pipeline;
  Pipeline<S::kStages> pipeline;
  Feed<S> feed;

  static auto kernel() { return attnmask_bwd_dq<T, S>; }

  DEVICE void init() { pipeline.init(S::kGroups); }

  struct Loader {
    DqBlock& block;
    const DqParams& p;
    int kv_head = 0;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      kv_head = unsigned(tile.head) / p.group_size;
      block.tile_pipeline.load(n, p.schedule, tile, has_steps, TileSource(block.q, p.q),
                               TileSource(block.grad_out, p.grad_out));
    }
    DEVICE void step(unsigned n, const Place& tile) {
      block.pipeline.fill(n, sizeof k[0] + sizeof v[0], [&](uint64_t* done) {
        const Place from = {tile.batch, kv_head, block.feed.record(n).first};
        block.k[n % S::kStages].load(p.k, from, done);
        block.v[n % S::kStages].load(p.v, from, done);
      });
    }
  };

  DEVICE void produce(const DqParams& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}); }

  DEVICE void consume(const DqParams& p, int group) {
    unsigned step = 0;
    consume_tiles(*this, [&](unsigned n, const auto& tile, bool more) {
      keep_uniform(step);
      const RowMask mask(p.schedule, p.plan, tile.item, group);
      RowRecords records(p, mask);
      const Side<kPartRows, D> queries = {q[n % S::kTileStages][group], grad_out[n % S::kTileStages][group]};
      float dq[D / 2] = {};
      tile_pipeline.tile_under_way(n);

      for (; more; pipeline.release(step++)) {
        pipeline.wait(step);
        const HeldStep<N> held = feed.step(step);
        more = !(held.flags & kLast);
        if (!feed.concerns(tile, group, held)) continue;
        const Side<N, D> keys = {k[step % S::kStages], v[step % S::kStages]};
        float weights[N / 2], grads[N / 2];
        uint32_t narrow_grads[N / 4];
        pair_gradients<T, true>(weights, grads, queries, keys, records, p.scoring, mask, held, group);
        narrow<T>(narrow_grads, grads);
        start_weighted_sum<T>(dq, narrow_grads, keys.for_scores);
        finish_products<0>(dq, narrow_grads);
      }

      mask.zero_rows(dq, mask.is_dead(0), mask.is_dead(1));  // far rows too, which `finish_backward` overwrites
      queries.for_scores.template store<D>(p.dq, mask.part_place(), group, [&](int i) {
        return hw::pack<T>(dq[2 * i] * p.scale, dq[2 * i + 1] * p.scale);
      });
    });
  }
};

}  // namespace attnmask
