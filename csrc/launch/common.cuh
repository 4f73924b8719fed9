// Turns the structs of api.h into kernel parameters.
#pragma once
#include <stdexcept>

#include "api.h"
#include "hardware/runtime.cuh"
#include "kernels/backward.cuh"
#include "parts/rows.cuh"
#include "parts/scheduler.cuh"
#include "parts/shape.cuh"

namespace attnmask {

template <class T>
T* pointer(Address address) { return reinterpret_cast<T*>(address); }

// Copies boxes of `heads` x `tokens` lines, the heads of one token being adjacent rows in shared memory.
inline hw::TensorMap map_of(const Tensor& x, int heads, int tokens, int element_bytes = 2) {
  auto stride = [&](int size, int64_t elements) {  // any stride is right for one entry, but not any is accepted
    return uint64_t(size > 1 ? elements : x.dim) * element_bytes;
  };
  return hw::tensor_map(
      x.data, element_bytes, {uint64_t(x.dim), uint64_t(x.heads), uint64_t(x.length), uint64_t(x.batch)},
      {stride(x.heads, x.head_stride), stride(x.length, x.token_stride), stride(x.batch, x.batch_stride)},
      {uint32_t(kLineBytes / element_bytes), uint32_t(heads), uint32_t(tokens), 1});
}

inline PlanView view_by_query(const Call& call, int near_span = INT_MAX) {
  const Plan& plan = call.plan;
  return {pointer<int>(plan.queries), pointer<int>(plan.keys), pointer<uint32_t>(plan.query_bits),
          pointer<int8_t>(plan.cells), plan.batch, plan.heads, plan.fields, call.q.length, call.k.length,
          ceil_div(call.k.length, 32), 1, near_span};
}

inline PlanView view_by_key(const Call& call) {
  PlanView view = view_by_query(call);
  std::swap(view.own, view.other);
  std::swap(view.own_length, view.other_length);
  std::swap(view.own_cell_stride, view.other_cell_stride);
  view.bits = pointer<uint32_t>(call.plan.key_bits);
  return view;
}

inline Scoring scoring_of(const Call& call) {
  const float scale_log2 = call.raw_scores ? call.scale * kLog2E : kLog2E;
  return {call.raw_scores, scale_log2, 1 / scale_log2, call.softcap != 0 ? call.scale / call.softcap : call.scale, call.softcap};
}

inline RowIndex rows_of(const Tensor& x) { return {x.batch, x.heads, x.length}; }
inline Stats stats_of(const Call& call, Address stats) { return {pointer<float>(stats), rows_of(call.q)}; }

// The schedule over the tiles of `own`. Enqueues what clears its ticket and fills its order.
Schedule start_schedule(const Call& call, const Launch& launch, const Tensor& own, const PlanView& plan, int parts,
                        bool last_first);

template <class Params>
void launch_rows(const Call& call, void (*for_bfloat16)(Params), void (*for_half)(Params), const Tensor& rows,
                 const Params& params) {
  const int blocks = ceil_div(rows.batch * rows.heads * rows.length, kRowsPerBlock);
  hw::launch(call.bfloat16 ? for_bfloat16 : for_half, blocks, kRowThreads, 0, call.stream, params);
}

// Fills what both backward kernels need. `pack` and `query_tokens` give the box of a load of queries.
inline void describe_backward(BackwardParams& p, const Call& call, const Backward& pass, int pack, int query_tokens,
                              int key_tokens) {
  static_assert(sizeof(QueryRecord) == kRecordSize * sizeof(float));
  p.q = map_of(call.q, pack, query_tokens);
  p.grad_out = map_of(pass.grad_out, pack, query_tokens);
  p.k = map_of(call.k, 1, key_tokens);
  p.v = map_of(call.v, 1, key_tokens);
  p.scoring = scoring_of(call);
  p.query_rows = rows_of(call.q);
  p.records = pointer<QueryRecord>(pass.records);
  p.group_size = call.q.heads / call.k.heads;
}

// The compiled shapes of one tiled kernel, whose entry point is `Block<T, S>::kernel()`.
template <template <class, class> class Block, class... Shapes>
struct Family {
  static std::vector<Tiling> tilings() { return {Shapes::kTiling...}; }

  static Tiling tiling(const Launch& launch) { return tilings().at(launch.tiling); }

  template <class Params>
  static void run(const Call& call, const Launch& launch, const Params& params) {
    int index = 0;
    ((index++ == launch.tiling ? run_shape<Shapes>(call, launch, params) : void()), ...);
  }

 private:
  template <class S, class Params>
  static void run_shape(const Call& call, const Launch& launch, const Params& params) {
    using WithBFloat16 = Block<hw::BFloat16, S>;
    using WithHalf = Block<hw::Half, S>;
    hw::launch(call.bfloat16 ? WithBFloat16::kernel() : WithHalf::kernel(), launch.blocks, S::kThreads,
               sizeof(WithHalf), call.stream, params);
  }
};

}  // namespace attnmask
