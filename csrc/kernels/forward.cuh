// The forward pass. A tile of (token, head) query rows stays put while keys and values stream past.
#pragma once
#include "kernels/tiled.cuh"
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
  uint8_t* residual;
  float* partial_out;
  float2* partial_stats;  // (row_max, row_sum)
  int group_size, value_dim;
};

template <class T, class S>
struct ForwardBlock;

template <class T, class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksPerSm) void attnmask_fwd(const __grid_constant__ ForwardParams p) {
  run_block<ForwardBlock<T, S>, S>(p);
}

template <class T, class S>
struct ForwardBlock {
  static_assert(S::kParts == S::kGroups);
  static constexpr int N = S::kBlockN;

  Matrix<kPartRows, S::kDim> q[S::kTileStages][S::kParts];
  Matrix<N, S::kDim> k[S::kStages];
  Matrix<N, S::kValueDim> v[S::kStages];
  TilePipeline<S::kTileStages> tile_pipeline;
  Pipeline<S::kStages> k_pipeline, v_pipeline;
  Feed<S> feed;

  static auto kernel() { return attnmask_fwd<T, S>; }

  DEVICE void init() {
    k_pipeline.init(S::kGroups);
    v_pipeline.init(S::kGroups);
  }

  // Values are used one step after their keys, so they are loaded one step later too.
  struct Loader {
    ForwardBlock& block;
    const ForwardParams& p;
    int kv_head = 0;

    DEVICE void begin_tile(unsigned n, Place tile, bool has_steps) {
      kv_head = unsigned(tile.head) / p.group_size;
      block.tile_pipeline.load(n, p.schedule, tile, has_steps, TileSource(block.q, p.q));
    }
    DEVICE void step(unsigned n, const Place& tile) {
      load(block.k_pipeline, block.k, p.k, n, tile);
      if (n > 0 && !(block.feed.step(n - 1).flags & kLast)) load(block.v_pipeline, block.v, p.v, n - 1, tile);
      if (block.feed.step(n).flags & kLast) load(block.v_pipeline, block.v, p.v, n, tile);
    }
    template <class Stage>
    DEVICE void load(Pipeline<S::kStages>& pipeline, Stage* stages, const hw::TensorMap& map, unsigned n, const Place& tile) {
      pipeline.fill(n, sizeof(Stage), [&](uint64_t* done) {
        stages[n % S::kStages].load(map, {tile.batch, kv_head, block.feed.record(n).first}, done);
      });
    }
  };

  DEVICE void produce(const ForwardParams& p) { feed.produce(p.schedule, p.plan, Loader{*this, p}); }

  // Ping-pong: warpgroups take the tensor cores in turn, so that one's softmax overlaps the next one's products.
  DEVICE static void take_turn(int group) {
    if constexpr (S::kGroups > 1) hw::barrier_sync(kPingPong + group, 2 * kWarpgroup);
  }
  DEVICE static void pass_turn(int group) {
    if constexpr (S::kGroups > 1) hw::barrier_arrive(kPingPong + (group + 1) % S::kGroups, 2 * kWarpgroup);
  }

  DEVICE void consume(const ForwardParams& p, int group) {
    if (group == S::kGroups - 1) pass_turn(group);
    unsigned step = 0;

    consume_tiles(*this, [&](unsigned n, const auto& tile, bool has_steps) {
      keep_uniform(step);
      const RowMask mask(p.schedule, p.plan, tile.item, group);
      auto& queries = q[n % S::kTileStages][group];
      OnlineSoftmax<T> softmax;
      HeldStep<N> current, previous;
      float acc[S::kValueDim / 2] = {}, scores[N / 2], normalizer[2];
      uint32_t weights[N / 4];

      auto receive_keys = [&] {
        k_pipeline.wait(step);
        current = feed.step(step);
      };
      auto advance = [&] {
        previous = current;
        ++step;
        if (previous.flags & kLast) return false;
        receive_keys();
        return true;
      };
      auto start_scores = [&] { start_dots<T>(scores, queries, k[step % S::kStages]); };
      auto weigh_scores = [&] {
        k_pipeline.release(step);
        p.scoring.to_scores(scores);
        softmax.to_weights(scores, mask.apply(scores, current), p.scoring);
      };
      auto start_previous_values = [&] {
        auto& values = v[(step - 1) % S::kStages];
        v_pipeline.wait(step - 1);
        clear_dead(previous, group, values);
        start_weighted_sum<T>(acc, weights, values);
      };
      auto finish_values = [&](int steps_ago) {
        finish_products<0>(acc, weights);
        v_pipeline.release(step - steps_ago);
      };

      if (has_steps) {
        receive_keys();
        start_scores();
        tile_pipeline.tile_under_way(n);
        finish_products<0>(scores);
        weigh_scores();
        narrow<T>(weights, scores);
        for (bool more = advance(); more;) {
          take_turn(group);
          start_scores();
          start_previous_values();
          pass_turn(group);
          finish_products<1>(scores);
          weigh_scores();
          // The wait for the next keys also stops ptxas from moving the wait for the product above the softmax.
          hw::pin(scores);
          more = advance();
          finish_values(2);
          narrow<T>(weights, scores);
          softmax.rescale_sums(acc);
        }
        start_previous_values();
        write_statistics(p, mask, softmax, normalizer);
        finish_values(1);
      } else {
        tile_pipeline.tile_under_way(n);
        write_statistics(p, mask, softmax, normalizer);
      }

      mask.zero_rows(acc, normalizer[0] == 0, normalizer[1] == 0);
#pragma unroll
      for (int e = 0; e < S::kValueDim / 2; ++e) acc[e] *= normalizer[row_of(e)];
      if (p.schedule.splits > 1) return write_partial(p, mask, acc);
      queries.template store<S::kValueDim>(p.out, mask.part_place(), group,
                                           [&](int i) { return hw::pack<T>(acc[2 * i], acc[2 * i + 1]); });
      if (p.residual) write_residual(p, mask, acc);
    });
  }

  // Even lanes take a thread's first row, and odd ones its second.
  DEVICE static void write_statistics(const ForwardParams& p, const RowMask& mask, const OnlineSoftmax<T>& softmax,
                                      float (&normalizer)[2]) {
    const Fragment own;
    const bool r = own.thread % 2, writes = own.thread % 4 < 2;
    const Place row = mask.place(own.row(r));
    auto [row_max, row_sum, factor] = softmax.finish(r, p.scoring);
    if (p.schedule.splits == 1) {
      const RowResult result(row_max, row_sum, p.scoring.scale_log2, p.sinks ? p.sinks + row.head : nullptr);
      if (writes && row.token >= 0) result.write(p.stats, row);
      factor *= result.normalizer;
    } else if (writes && row.token >= 0) {
      hw::write(p.partial_stats + p.stats.rows(row, mask.item.split), float2{row_max, row_sum});
    }
    const float other = hw::shuffle_xor(factor, 1);
    normalizer[0] = r ? other : factor, normalizer[1] = r ? factor : other;
  }

  DEVICE static void write_residual(const ForwardParams& p, const RowMask& mask, const float (&out)[S::kValueDim / 2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(Fragment().row(r));
      write_residuals<T>(row.token < 0 ? nullptr : p.residual + p.stats.rows(row) * p.value_dim, p.value_dim, out, r);
    }
  }

  DEVICE static void write_partial(const ForwardParams& p, const RowMask& mask, const float (&acc)[S::kValueDim / 2]) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Place row = mask.place(Fragment().row(r));
      if (row.token < 0) continue;
      write_wide_row(p.partial_out + p.stats.rows(row, mask.item.split) * p.value_dim, p.value_dim, acc, r);
    }
  }
};

}  // namespace attnmask
