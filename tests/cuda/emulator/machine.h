// A model of one Hopper block on a CPU thread. Each CUDA thread is a fiber; warps, copies and products are
// interleaved at random, and a broken rule ends the launch with an exception.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

constexpr int kWarp = 32, kSharedLimit = 227 * 1024, kNamedBarriers = 16;

// ---- threads.cpp

struct Identity {
  int thread, block, blocks;
};
extern Identity self;

[[noreturn]] void fail(const std::string& message);
inline void require(bool holds, const char* message) {
  if (!holds) fail(message);
}

uint32_t random_below(uint32_t bound);
void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

// Parks this thread until `(*word & mask) != stale`. `what` names the wait in a deadlock report.
void wait_for_change(const uint32_t* word, uint32_t mask, uint32_t stale, const char* what);

// Every lane gives a value and gets all 32. `what` must be the same pointer in all lanes.
const uint64_t* exchange(uint64_t value, const char* what);

// Beyond the card's named barriers there is one for each warpgroup's tensor cores.
void named_barrier(int id, int threads, bool wait);
int block_threads();
void set_registers(int count, bool grow);

// ---- memory.cpp

extern char* const shared;
void reset_memory(int shared_bytes);
void check_memory_at_exit();
uint32_t shared_address(const void* pointer, size_t bytes = 1);
void check_global(const void* pointer, size_t bytes, size_t alignment);

// The 128-byte swizzle acts on addresses, not on tiles.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

// A store reaches the tensor cores and the copy engine only at its thread's next fence.
void store_until_fence(char* to, const void* value, int bytes);
void fence();

void mbarrier_init(uint64_t* barrier, int arrivals);
void mbarrier_arrive(uint64_t* barrier, uint32_t expected_bytes);
void mbarrier_wait(uint64_t* barrier, uint32_t parity);

struct TensorMap {
  uintptr_t data;
  int element_bytes;
  uint64_t sizes[4], strides[3];
  uint32_t box[4];
};
void check_tensor_map(const TensorMap& map);
void copy_in(char* to, const TensorMap& map, const int* at, uint64_t* done);
void copy_out(const char* from, const TensorMap& map, const int* at, bool add);
void commit_copies_out();
void wait_copies_out();

// Lands one of the copies in flight; false if there is none.
bool land_a_copy();

// ---- tensor_cores.cpp

struct Product {
  float* c;
  int n;
  bool bfloat16, add;
  const uint32_t* a_registers;  // or null, with a descriptor
  uint64_t a, b;
  bool a_transposed, b_transposed;
};
void mma_begin();
void mma(const Product& product);
void mma_commit();
void mma_wait(int pending);
void reset_products();
void check_products_at_exit();

float to_float(uint16_t bits, bool bfloat16);
uint16_t from_float(float value, bool bfloat16);

}  // namespace emulator
