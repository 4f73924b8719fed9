// For the kernels that only pass over memory: eight lanes take one row, eight elements at a time.
#pragma once
#include "api.h"
#include "parts/matrix.cuh"

namespace attnmask {

constexpr int kRowThreads = 256, kRowLanes = 8, kRowsPerBlock = kRowThreads / kRowLanes;

__host__ __device__ constexpr int wide_dq_pitch(int dim) { return ceil_div(dim, kWideDqPanel) * kWideDqPanel; }

struct Row {
  int index;  // in [batch, heads, length] order
  bool exists;
  Place place;

  DEVICE explicit Row(const Tensor& x) : Row(x, hw::block_index() * kRowsPerBlock + hw::thread_index() / kRowLanes) {}
  DEVICE Row(const Tensor& x, int index) : index(index) {
    const int sequence = index / x.length;
    place = {sequence / x.heads, sequence % x.heads, index % x.length};
    exists = place.batch < x.batch;
  }

  DEVICE static int first_column() { return lane() % kRowLanes * 8; }
  static constexpr int kColumnStride = kRowLanes * 8;

  DEVICE uint4* in(const Tensor& x, int column) const {
    const int64_t offset = place.batch * x.batch_stride + place.head * x.head_stride + place.token * x.token_stride;
    return reinterpret_cast<uint4*>(x.data + 2 * (offset + column));
  }
};

// Eight sums in fp32.
struct Octet {
  float values[8] = {};

  DEVICE void add(const float* from, float weight, int second_half = 4) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const float4 x = hw::read(reinterpret_cast<const float4*>(from + i / 4 * second_half));
      values[i] += x.x * weight;
      values[i + 1] += x.y * weight;
      values[i + 2] += x.z * weight;
      values[i + 3] += x.w * weight;
    }
  }

  template <class T>
  DEVICE uint4 narrowed(float factor) const {
    auto pair = [&](int i) { return hw::pack<T>(values[i] * factor, values[i + 1] * factor); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

}  // namespace attnmask
