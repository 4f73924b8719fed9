// What Python hands over, and the functions that it calls. Addresses are integers, so nothing here needs libtorch.
#pragma once
#include <cstdint>
#include <vector>

namespace attnmask {

using Address = std::uintptr_t;  // 0 where the tensor is absent

// 16-bit [batch, heads, length, dim]. The last axis is contiguous; strides count elements.
struct Tensor {
  Address data;
  int batch, heads, length, dim;
  int64_t batch_stride, head_stride, token_stride;
};

// attnmask/core/plan.py defines these tensors.
struct Plan {
  Address queries, keys, query_bits, key_bits, cells;
  int batch, heads, fields;
};

struct Call {
  Tensor q, k, v;
  Plan plan;
  bool bfloat16, raw_scores;
  float scale, softcap;  // a softcap of 0 is none
  int device;
  Address stream;
};

// One compiled kernel, as the heuristics see it.
struct Tiling {
  int dim, value_dim;
  int parts, part_rows;  // a tile's stationary rows
  int block_n;           // streamed tokens per step
  int blocks_per_sm;
  bool few, short_spans, long_spans;  // the work that it suits: too few tiles to fill the GPU, or such intervals
};

// How one kernel is to run; attnmask/backends/cuda/heuristics.py decides.
struct Launch {
  int tiling;
  int pack;                // query heads that share a tile
  int splits;              // blocks that share a tile's streamed range
  int section;             // heads in flight together
  int blocks;
  int min_span, max_span;  // the kernel does nothing unless the mean interval length is in [min_span, max_span)
  Address ticket;          // one int32 of scratch; absent if every block has one item
  Address order;           // int32 scratch [plan rows, tiles]; absent if tiles are not to be sorted
};

struct Forward {
  Tensor out;
  Address residual;  // int8 [B, Hq, Lq, Dv]
  Address stats, sinks;
  Address partial_out, partial_stats;  // fp32 [splits, B, Hq, Lq, Dv] and [splits, B, Hq, Lq, 2]
};

struct Backward {
  Tensor out, grad_out, dq, dk, dv;
  Address residual, stats, grad_lse;
  Address records;                 // fp32 [B, Hq, Lq, kRecordSize], delta first
  int near_span;                   // a query with a longer interval is *far*: its dq is summed in wide_dq
  Address wide_dq;                 // fp32 [B, Hq, Lq, D], in whole panels of kWideDqPanel
  Address partial_dk, partial_dv;  // fp32 [splits, B, Hkv, Lk, D or Dv]
};

constexpr int kMaxSplits = 32, kRecordSize = 4, kWideDqPanel = 32;

std::vector<Tiling> forward_tilings(), dq_tilings(), dkdv_tilings();

// Throws if the driver is too old for this build. The device becomes the thread's current one, as with each launch.
void check_device(int device);

void forward(const Call&, const Forward&, const Launch&);
void combine_splits(const Call&, const Forward&, int splits);

void prepare_backward(const Call&, const Backward&);
void backward_dq(const Call&, const Backward&, const Launch&);
void backward_dkdv(const Call&, const Backward&, const Launch&);
void finish_backward(const Call&, const Backward&, int splits);

}  // namespace attnmask
