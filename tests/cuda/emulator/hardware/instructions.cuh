// Stands in for csrc/hardware/instructions.cuh, and for the little of CUDA C++ that the kernels use.
#pragma once
#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "machine.h"

#define DEVICE inline
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
using std::max;
using std::min;

namespace attnmask::hw {

struct Half {};
struct BFloat16 {};
template <class T>
constexpr bool kIsBFloat16 = std::is_same_v<T, BFloat16>;
using emulator::TensorMap;

inline int thread_index() { return emulator::self.thread; }
inline int block_index() { return emulator::self.block; }
inline int block_count() { return emulator::self.blocks; }

inline void sync_block() { emulator::named_barrier(0, emulator::block_threads(), true); }
inline void sync_warp() { emulator::exchange(0, "sync_warp"); }
inline void named_barrier(int id, int threads, bool wait) {
  emulator::require(id < emulator::kNamedBarriers, "no such named barrier");
  emulator::named_barrier(id, threads, wait);
}
inline void barrier_sync(int id, int threads) { named_barrier(id, threads, true); }
inline void barrier_arrive(int id, int threads) { named_barrier(id, threads, false); }

template <int Count>
void grow_registers() { emulator::set_registers(Count, true); }
template <int Count>
void shrink_registers() { emulator::set_registers(Count, false); }

template <class Combine>
int reduce(int x, const char* what, Combine combine) {
  const uint64_t* all = emulator::exchange(x, what);
  return std::accumulate(all + 1, all + emulator::kWarp, int(all[0]), combine);
}

inline bool elect() { return emulator::exchange(0, "elect"), thread_index() % emulator::kWarp == 0; }
inline int shuffle(int x, int lane) { return emulator::exchange(x, "shuffle")[lane]; }
inline float shuffle_xor(float x, int lanes) {
  const uint64_t* all = emulator::exchange(std::bit_cast<uint32_t>(x), "shuffle_xor");
  return std::bit_cast<float>(uint32_t(all[thread_index() % emulator::kWarp ^ lanes]));
}
inline uint32_t ballot(bool x) {
  return reduce(uint32_t(x) << thread_index() % emulator::kWarp, "ballot", [](int a, int b) { return a | b; });
}
inline int warp_min(int x) { return reduce(x, "warp_min", [](int a, int b) { return min(a, b); }); }
inline int warp_max(int x) { return reduce(x, "warp_max", [](int a, int b) { return max(a, b); }); }
inline int warp_sum(int x) { return reduce(x, "warp_sum", [](int a, int b) { return a + b; }); }

inline float exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline float reciprocal(float x) { return 1 / x; }
inline int opaque(int x) { return x; }

inline uint32_t funnel_left(uint32_t low, uint32_t high, int shift) {
  return (uint64_t(high) << 32 | low) << min(uint32_t(shift), 32u) >> 32;
}
inline uint32_t funnel_right(uint32_t low, uint32_t high, int shift) {
  return (uint64_t(high) << 32 | low) >> (shift & 31);
}

template <class T>
uint32_t pack(float low, float high) {
  return emulator::from_float(low, kIsBFloat16<T>) | uint32_t(emulator::from_float(high, kIsBFloat16<T>)) << 16;
}
template <class T>
float2 unpack(uint32_t pair) {
  return {emulator::to_float(pair, kIsBFloat16<T>), emulator::to_float(pair >> 16, kIsBFloat16<T>)};
}

template <class T>
T& checked(T* pointer) {
  emulator::check_global(pointer, sizeof(T), sizeof(T));
  return *pointer;
}
template <class T>
T read(const T* from) { return checked(from); }
template <class T>
void write(T* to, T value) { checked(to) = value; }
inline int fetch_add(int* counter, int amount) { return (checked(counter) += amount) - amount; }

template <class Layout>
Layout& shared_memory() {
  emulator::shared_address(emulator::shared, sizeof(Layout));
  return *reinterpret_cast<Layout*>(emulator::shared);
}
inline uint32_t shared_address(const void* pointer) { return emulator::shared_address(pointer); }

template <class T>
void store_shared(char* to, T value) { emulator::store_until_fence(to, &value, sizeof value); }

inline void store_matrices(char* row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  emulator::require(shared_address(row) % 16 == 0, "a misaligned stmatrix");
  const uint64_t* rows = emulator::exchange(reinterpret_cast<uint64_t>(row), "stmatrix");
  const uint32_t values[] = {a, b, c, d};
  const int lane = thread_index() % emulator::kWarp;
  for (int m = 0; m < 4; ++m) store_shared(reinterpret_cast<char*>(rows[m * 8 + lane / 4]) + lane % 4 * 4, values[m]);
}

inline void fence_async() { emulator::fence(); }

using emulator::mbarrier_init;
using emulator::mbarrier_wait;
inline void fence_mbarrier_init() {}
inline void mbarrier_arrive(uint64_t* barrier) { emulator::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expecting(uint64_t* barrier, uint32_t bytes) { emulator::mbarrier_arrive(barrier, bytes); }

inline void copy_in(char* to, const TensorMap& map, const int (&at)[4], uint64_t* done) {
  emulator::copy_in(to, map, at, done);
}
inline void copy_out(const char* from, const TensorMap& map, const int (&at)[4]) {
  emulator::copy_out(from, map, at, false);
}
inline void add_out(const char* from, const TensorMap& map, const int (&at)[4]) {
  emulator::copy_out(from, map, at, true);
}
using emulator::commit_copies_out;
using emulator::wait_copies_out;

enum class Major { K, MN };

template <class T, Major A, Major B, int Count>
void mma(float (&c)[Count], uint64_t a, uint64_t b, bool add) {
  emulator::mma({c, 2 * Count, kIsBFloat16<T>, add, nullptr, a, b, A == Major::MN, B == Major::MN});
}
template <class T, int N>
void mma(float* c, const uint32_t* a, uint64_t b) {
  emulator::mma({c, N, kIsBFloat16<T>, true, a, 0, b, false, true});
}
using emulator::mma_begin;
using emulator::mma_commit;
template <int Pending>
void mma_wait() { emulator::mma_wait(Pending); }

template <class T, int Count>
void pin(T (&)[Count]) {}

}  // namespace attnmask::hw
