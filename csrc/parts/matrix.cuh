// Matrices in shared memory: copies to and from them, and products of them.
#pragma once
#include "parts/threads.cuh"

namespace attnmask {

constexpr int kLineBytes = 128, kLineElements = 64;

// Where a matrix starts in a [batch, heads, length, dim] tensor.
struct Place {
  int batch, head, token;
};

// 16-bit values in panels of 64 columns, each [Rows] 128-byte lines. Within a line, 16-byte unit `u` lies at
// `u ^ row % 8`: the swizzle that TMA and the tensor cores share.
template <int Rows, int Columns>
struct alignas(1024) Matrix {
  static_assert(Rows % 16 == 0 && Columns % 16 == 0);
  static constexpr int kPanels = ceil_div(Columns, kLineElements), kPanelBytes = Rows * kLineBytes;
  static constexpr int kRowBytes = kPanels * kLineBytes, kUnits = kRowBytes / 16;

  char panels[kPanels][kPanelBytes];

  DEVICE char* unit(int row, int u) { return panels[u / 8] + row * kLineBytes + (u % 8 ^ row % 8) * 16; }

  DEVICE void load(const hw::TensorMap& map, Place from, uint64_t* done) {
#pragma unroll
    for (int p = 0; p < kPanels; ++p)
      hw::tma_load(panels[p], map, {p * kLineElements, from.head, from.token, from.batch}, done);
  }

  // Copies a warpgroup's accumulator out through this matrix. `pair(i)` gives elements 2i and 2i + 1, packed.
  template <int Width, class Pair>
  DEVICE void store(const hw::TensorMap& map, Place to, int group, Pair pair) {
    stage<Width>(pair);
    publish_stores(group);
    if (thread_in_group() != 0) return;
#pragma unroll
    for (int p = 0; p < ceil_div(Width, kLineElements); ++p)
      hw::tma_store(panels[p], map, {p * kLineElements, to.head, to.token, to.batch});
    hw::tma_commit();
  }

  template <int Width, class Pair>
  DEVICE void stage(Pair pair) {
    static_assert(Rows == kPartRows && Width <= Columns);
    const unsigned thread = thread_in_group(), row = thread / kWarp * 16 + thread % 16;
    const unsigned first = row * kLineBytes + (thread / 16 % 2 ^ row % 8) * 16;
#pragma unroll
    for (int i = 0; i < Width / 4; i += 4)
      hw::store_matrices(panels[i / 16] + (first ^ i / 2 % 8 * 16), pair(i), pair(i + 1), pair(i + 2), pair(i + 3));
  }

  DEVICE void zero_row(int row, int first_unit = 0, int unit_stride = 1) {
#pragma unroll 1
    for (int u = first_unit; u < kUnits; u += unit_stride) hw::store_shared(unit(row, u), uint4{});
  }

  DEVICE hw::Descriptor descriptor(int panel = 0, uint32_t panel_bytes = 16) const {
    return {panels[panel], panel_bytes};
  }

  // What to add to a descriptor to move on by `n` times 16 columns, or rows.
  DEVICE static constexpr int column_offset(int n) { return n / 4 * kPanelBytes + n % 4 * 32; }
  DEVICE static constexpr int row_offset(int n) { return n * 16 * kLineBytes; }
};

// Starts c = a b^T.
template <class T, int N, int Dim>
DEVICE void start_dots(float (&c)[N / 2], const Matrix<kPartRows, Dim>& a, const Matrix<N, Dim>& b) {
  const hw::Descriptor left = a.descriptor(), right = b.descriptor();
  hw::pin(c);
  hw::mma_begin();
#pragma unroll
  for (int n = 0; n < Dim / 16; ++n)
    hw::mma<T, hw::Major::K, hw::Major::K>(c, left + a.column_offset(n), right + b.column_offset(n), n > 0);
  hw::mma_commit();
}

// Starts c += weights b. The weights are an accumulator, packed by `narrow`.
template <class T, int N, int Dim>
DEVICE void start_weighted_sum(float (&c)[Dim / 2], uint32_t (&weights)[N / 4], const Matrix<N, Dim>& b) {
  constexpr int kRest = Dim % kLineElements, kWhole = Dim - kRest;  // a product is whole panels, or part of one
  const hw::Descriptor right = b.descriptor(0, b.kPanelBytes);
  hw::pin(c);
  hw::pin(weights);
  hw::mma_begin();
#pragma unroll
  for (int n = 0; n < N / 16; ++n) {
    hw::mma<T, kWhole>(c, weights + 4 * n, right + b.row_offset(n));
    if constexpr (kRest > 0)
      hw::mma<T, kRest>(c + kWhole / 2, weights + 4 * n, right + (b.row_offset(n) + b.column_offset(kWhole / 16)));
  }
  hw::mma_commit();
}

// Starts c = the sum over i of (one panel of a[i])^T (one panel of b[i]).
template <class T, class A, class B, int Count>
DEVICE void start_transposed_sum(float (&c)[32], const A (&a)[Count], int a_panel, const B (&b)[Count], int b_panel) {
  hw::pin(c);
  hw::mma_begin();
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    const hw::Descriptor left = a[i].descriptor(a_panel), right = b[i].descriptor(b_panel);
#pragma unroll
    for (int n = 0; n < kPartRows / 16; ++n)
      hw::mma<T, hw::Major::MN, hw::Major::MN>(c, left + A::row_offset(n), right + B::row_offset(n), i + n > 0);
  }
  hw::mma_commit();
}

// Waits until at most `Pending` products are running. The arguments are the registers of those that have ended.
template <int Pending, class... Registers>
DEVICE void finish_products(Registers&... registers) {
  hw::mma_wait<Pending>();
  (hw::pin(registers), ...);
}

template <class T, int Count>
DEVICE void narrow(uint32_t (&to)[Count / 2], const float (&from)[Count]) {
#pragma unroll
  for (int i = 0; i < Count / 2; ++i) to[i] = hw::pack<T>(from[2 * i], from[2 * i + 1]);
}

// The dq buffer's rows are whole panels of 32 columns. This is where, in units of four columns, a panel keeps the lower
// or upper half of its `octet`th eight: the order in which a warp's stores meet no bank twice.
DEVICE constexpr int addend_unit(int octet, int half) { return half * 4 + octet; }

// 64 x 64 fp32 values on their way to being added into the dq buffer.
struct Addend {
  Matrix<kPartRows, 2 * kLineElements> bytes;

  template <class Where>
  DEVICE void add(const float (&c)[32], const hw::TensorMap& map, int column, int group, Where where) {
    const Fragment own;
    const int row = own.row(0), first_unit = addend_unit(0, own.column(0) / 4) ^ row % 8;
    char* line = bytes.panels[0] + row * kLineBytes + own.column(0) % 4 * 4;
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      char* unit = line + (first_unit ^ octet) * 16;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int e = i / 2 * 16 + octet * 4 + i % 2 * 2;
        hw::store_shared(unit + i / 2 * bytes.kPanelBytes + i % 2 * 8 * kLineBytes, float2{c[e], c[e + 1]});
      }
    }
    publish_stores(group);
    if (own.thread != 0) return;
    const Place to = where();
#pragma unroll
    for (int p = 0; p < 2; ++p) hw::tma_add(bytes.panels[p], map, {column + p * 32, to.head, to.token, to.batch});
    hw::tma_commit();
  }
};

// Writes this thread's share of row `r` of an accumulator to fp32 memory.
template <int Count>
DEVICE void write_wide_row(float* to, int dim, const float (&c)[Count], int r) {
  to += Fragment().column(0);
#pragma unroll
  for (int e = 2 * r; e < Count; e += 4)
    if (e / 4 * 8 < dim) hw::write(reinterpret_cast<float2*>(to + e / 4 * 8), float2{c[e], c[e + 1]});
}

}  // namespace attnmask
