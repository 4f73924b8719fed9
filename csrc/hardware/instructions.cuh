// Every Hopper instruction that the kernels use, by name. No other device code holds PTX or intrinsics.
#pragma once
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/ptx>
#include <cute/arch/mma_sm90.hpp>
#include <type_traits>
#include <utility>

#define DEVICE __device__ __forceinline__

namespace attnmask::hw {

namespace ptx = cuda::ptx;
namespace gmma = cute::SM90::GMMA;

using Half = cute::half_t;
using BFloat16 = cute::bfloat16_t;
using TensorMap = CUtensorMap;

// ---- Threads and blocks

// Read afresh at each use: the compiler would otherwise keep all that follows from it in registers, and spill.
DEVICE int thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}
DEVICE int block_index() { return blockIdx.x; }
DEVICE int block_count() { return gridDim.x; }

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void barrier_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

template <int Count>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }
template <int Count>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

// ---- Across a whole warp

// True in one lane.
DEVICE bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

DEVICE int shuffle(int x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE uint32_t shuffle_xor(uint32_t x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
DEVICE uint32_t ballot(bool x) { return __ballot_sync(~0u, x); }
DEVICE bool any(bool x) { return __any_sync(~0u, x); }
DEVICE int warp_min(int x) { return __reduce_min_sync(~0u, x); }
DEVICE int warp_max(int x) { return __reduce_max_sync(~0u, x); }
DEVICE int warp_sum(int x) { return __reduce_add_sync(~0u, x); }

// ---- Arithmetic

DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-22.
DEVICE float log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// With both sides computed: the compiler would branch.
DEVICE float select(bool which, float yes, float no) {
  asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; selp.f32 %0, %0, %1, p; }" : "+f"(yes) : "f"(no), "r"(int(which)));
  return yes;
}

// x, with its origin hidden from the compiler, so that no arithmetic on it is moved out of a loop.
DEVICE int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// The upper word of `high:low << min(shift, 32)`, and the lower word of `high:low >> shift % 32`.
DEVICE uint32_t funnel_left(uint32_t low, uint32_t high, int shift) { return __funnelshift_lc(low, high, shift); }
DEVICE uint32_t funnel_right(uint32_t low, uint32_t high, int shift) { return __funnelshift_r(low, high, shift); }

// Byte `i` of the result is the byte of `high:low` that the `i`th hexadecimal digit of `choice` names.
DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

// `earlier << 16`, with two saturated bytes below it.
DEVICE uint32_t shift_in_bytes(uint32_t earlier, int high, int low) {
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(earlier) : "r"(high), "r"(low));
  return earlier;
}

template <class T>
DEVICE uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <class T>
DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) return __half22float2(reinterpret_cast<const __half2&>(pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// ---- Global memory

// Only for memory that the running kernel does not write.
template <class T>
DEVICE T read(const T* from) { return __ldg(from); }
template <class T>
DEVICE void write(T* to, T value) { *to = value; }
DEVICE int fetch_add(int* counter, int amount) { return atomicAdd(counter, amount); }

// ---- Shared memory

template <class Layout>
DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Layout*>(memory);
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// In one instruction: the compiler would load each half where it is used.
DEVICE float2 load_shared(const float2* from) {
  float2 both;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(both.x), "=f"(both.y) : "r"(shared_address(from)));
  return both;
}

// The tensor cores and TMA see these two kinds of store only after the writer's `fence_async`.
template <class T>
DEVICE void store_shared(char* to, T value) { *reinterpret_cast<T*>(to) = value; }

// Four 8 x 8 matrices of 16-bit values; lane `i` gives the address of row `i % 8` of matrix `i / 8`.
DEVICE void store_matrices(char* row, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

DEVICE void fence_async() { ptx::fence_proxy_async(ptx::space_shared); }

// ---- mbarriers

DEVICE void mbarrier_init(uint64_t* barrier, int arrivals) { ptx::mbarrier_init(barrier, arrivals); }
DEVICE void fence_mbarrier_init() { ptx::fence_proxy_async(); }
// One arrival for a whole warp.
DEVICE void mbarrier_arrive(uint64_t* barrier) {
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :: "r"(shared_address(barrier)) : "memory");
}
DEVICE void mbarrier_arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier, bytes);
}
DEVICE void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT; }"
               :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// ---- TMA. It fills loads with zeros, and clips stores, past any edge of the tensor.

DEVICE void tma_load(char* to, const TensorMap& map, const int (&at)[4], uint64_t* done) {
  ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, to, &map, at, done);
}
DEVICE void tma_store(const char* from, const TensorMap& map, const int (&at)[4]) {
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, at, from);
}
DEVICE void tma_add(const char* from, const TensorMap& map, const int (&at)[4]) {
  ptx::cp_reduce_async_bulk_tensor(ptx::space_global, ptx::space_shared, ptx::op_add, &map, at, from);
}
DEVICE void tma_commit() { ptx::cp_async_bulk_commit_group(); }
// Returns once this thread's committed copies have read their shared memory.
DEVICE void tma_wait_stores() { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{}); }

// ---- The tensor cores: c[64, N] (+)= a[64, 16] b[16, N], by a whole warpgroup.

// Major::K: the summed axis runs along an operand's rows in shared memory. Major::MN: across them.
using gmma::Major;

// Where an operand lies in shared memory, with the 128-byte swizzle and 1024 bytes between groups of 8 rows.
struct Descriptor {
  uint32_t low;

  // `panel_bytes` matters only where a product's N crosses panels.
  DEVICE Descriptor(const void* start, uint32_t panel_bytes) {
    asm("bfe.u32 %0, %1, 4, 14;" : "=r"(low) : "r"(shared_address(start)));
    low += panel_bytes >> 4 << 16;
  }

  DEVICE uint64_t operator+(int bytes) const {
    uint64_t whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low + (bytes >> 4)), "n"(1024 >> 4 | 1 << 30));
    return whole;
  }
};

template <class Op, size_t... I, class... Operands>
DEVICE void issue_mma(float* c, bool add, std::index_sequence<I...>, Operands... operands) {
  Op::fma(operands..., c[I]..., gmma::ScaleOut(add));
}

template <int N>
using MmaShape = cute::Shape<cute::_64, cute::Int<N>, cute::_16>;

template <class T, Major A, Major B, int Count>
DEVICE void mma(float (&c)[Count], uint64_t a, uint64_t b, bool add) {
  using Op = decltype(gmma::ss_op_selector<T, T, float, MmaShape<2 * Count>, A, B>());
  issue_mma<Op>(c, add, std::make_index_sequence<Count>{}, a, b);
}

// `c` is N / 2 registers, `a` is four, and b is Major::MN.
template <class T, int N>
DEVICE void mma(float* c, const uint32_t* a, uint64_t b) {
  using Op = decltype(gmma::rs_op_selector<T, T, float, MmaShape<N>, Major::K, Major::MN>());
  issue_mma<Op>(c, true, std::make_index_sequence<N / 2>{}, a[0], a[1], a[2], a[3], b);
}

DEVICE void mma_begin() { cute::warpgroup_arrive(); }
DEVICE void mma_commit() { cute::warpgroup_commit_batch(); }
template <int Pending>
DEVICE void mma_wait() { cute::warpgroup_wait<Pending>(); }

// Keeps the compiler from moving uses of these registers across `mma_begin` or `mma_wait`.
template <class T, int Count>
DEVICE void pin(T (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) cute::warpgroup_fence_operand(registers[i]);
}

}  // namespace attnmask::hw
