// wgmma. A warp computes its 16 rows of a group of products either when it commits them or when it waits for them.
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

struct Group {
  std::vector<Product> products;
  bool computed = false;
};

struct Queue {
  Group open;
  bool begun = false;
  std::deque<Group> committed;
};

Queue queues[1024];
int64_t multiply_adds;
bool in_step;  // the card ties a warpgroup's warps together in a way that is not documented, so both extremes are tried

const float* table(bool bfloat16) {
  static const auto tables = [] {
    std::vector<float> values(2 << 16);
    for (int i = 0; i < 2 << 16; ++i) values[i] = to_float(i, i >> 16);
    return values;
  }();
  return tables.data() + (bfloat16 << 16);
}

// Reads `count` x 16 values as to[k][i], `i` starting at `first` along M or N.
void read_operand(float (*to)[256], uint64_t descriptor, bool transposed, int first, int count, const float* values) {
  require(descriptor >> 62 == 1 && (descriptor >> 49 & 7) == 0, "a descriptor is not for the 128-byte swizzle");
  const uint32_t start = (descriptor & 0x3FFF) << 4, leading = (descriptor >> 16 & 0x3FFF) << 4;
  const uint32_t stride = (descriptor >> 32 & 0x3FFF) << 4, base = shared_address(shared);
  auto unit = [&](uint32_t offset) {
    const char* pointer = shared + swizzled(start + offset) - base;
    shared_address(pointer, 16);
    return reinterpret_cast<const uint16_t*>(pointer);
  };
  if (transposed) {
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < count; i += 8) {
        const uint16_t* from = unit((first + i) / 64 * leading + (first + i) % 64 * 2 + k / 8 * stride + k % 8 * 128);
        for (int j = 0; j < 8; ++j) to[k][i + j] = values[from[j]];
      }
  } else {
    for (int i = 0; i < count; ++i)
      for (int k = 0; k < 16; k += 8) {
        const uint16_t* from = unit((first + i) / 8 * stride + (first + i) % 8 * 128 + k * 2);
        for (int j = 0; j < 8; ++j) to[k + j][i] = values[from[j]];
      }
  }
}

// `of_lane(l)` is the same instruction as lane `l` issued it.
template <class OfLane>
void compute(OfLane of_lane) {
  static float a[16][256], b[16][256], c[16][256];
  const Product& product = of_lane(0);
  const float* values = table(product.bfloat16);
  multiply_adds += 16 * 16 * product.n;
  read_operand(b, product.b, product.b_transposed, 0, product.n, values);
  if (!product.a_registers) read_operand(a, product.a, product.a_transposed, self.thread / kWarp % 4 * 16, 16, values);
  for (int lane = 0; lane < kWarp; ++lane) {
    const Product& own = of_lane(lane);
    require(own.a == product.a && own.b == product.b && own.n == product.n, "lanes disagree on a wgmma");
    for (int e = 0; own.a_registers && e < 8; ++e)
      a[lane % 4 * 2 + e / 4 * 8 + e % 2][lane / 4 + e / 2 % 2 * 8] =
          values[own.a_registers[e / 2] >> e % 2 * 16 & 0xFFFF];
  }
  for (int row = 0; row < 16; ++row)
    for (int column = 0; column < product.n; column += 8) {
      float sums[8] = {};
      for (int k = 0; k < 16; ++k)
        for (int j = 0; j < 8; ++j) sums[j] += a[k][row] * b[k][column + j];
      std::memcpy(&c[row][column], sums, sizeof sums);
    }
  for (int lane = 0; lane < kWarp; ++lane) {
    float* own = of_lane(lane).c;
    for (int e = 0; e < product.n / 2; ++e)
      own[e] = (product.add ? own[e] : 0) + c[lane / 4 + e / 2 % 2 * 8][lane % 4 * 2 + e / 4 * 8 + e % 2];
  }
}

// By one lane, for its warp: the oldest `count` groups.
void compute_groups(size_t count) {
  Queue* warp = queues + self.thread / kWarp * kWarp;
  for (size_t g = 0; g < count; ++g) {
    if (std::exchange(warp->committed[g].computed, true)) continue;
    for (size_t i = 0; i < warp->committed[g].products.size(); ++i)
      compute([&](int lane) -> const Product& { return warp[lane].committed.at(g).products.at(i); });
  }
}

}  // namespace

void mma_begin() { queues[self.thread].begun = true; }

void mma(const Product& product) {
  require(queues[self.thread].begun, "a wgmma without its fence");
  require(product.n % 8 == 0 && product.n <= 256, "bad wgmma shape");
  queues[self.thread].open.products.push_back(product);
}

void mma_commit() {
  Queue& queue = queues[self.thread];
  queue.committed.push_back(std::exchange(queue.open, {}));
  queue.begun = false;
  exchange(0, "wgmma.commit_group");
  if (self.thread % kWarp == 0 && random_below(3) == 0) compute_groups(queue.committed.size());
  exchange(0, "wgmma.commit_group's end");
}

void mma_wait(int pending) {
  auto& committed = queues[self.thread].committed;
  const size_t ending = committed.size() - std::min<size_t>(committed.size(), pending);
  if (in_step) named_barrier(kNamedBarriers + self.thread / 128, 128, true);
  exchange(0, "wgmma.wait_group");
  if (self.thread % kWarp == 0) compute_groups(ending);
  exchange(0, "wgmma.wait_group's end");
  committed.erase(committed.begin(), committed.begin() + ending);
}

void reset_products() {
  in_step = random_below(3) == 0;
  for (int t = 0; t < block_threads(); ++t) {
    queues[t].open = {};
    queues[t].committed.clear();
  }
}

void check_products_at_exit() {
  const Queue& queue = queues[self.thread];
  require(queue.open.products.empty() && queue.committed.empty(), "a thread ended with a wgmma running");
}

float to_float(uint16_t bits, bool bfloat16) {
  return bfloat16 ? std::bit_cast<float>(uint32_t(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

uint16_t from_float(float value, bool bfloat16) {
  if (!bfloat16) return std::bit_cast<uint16_t>(_Float16(value));
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulator

extern "C" __attribute__((visibility("default"))) int64_t emulator_multiply_adds() { return emulator::multiply_adds; }
