// The state of a running launch: its blocks, their warps and their memory.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <deque>
#include <random>
#include <utility>

#include "program.h"

#define EACH_LANE(lane, lanes) \
  for (Lanes rest_ = (lanes), lane; rest_ && (lane = std::countr_zero(rest_), true); rest_ &= rest_ - 1)

constexpr uint8_t kPoison = 0xff;  // NaN in every float type

struct Extent {
  uint64_t start, end;
  std::vector<bool> touched;  // by sector
};

struct Counters {
  uint64_t instructions, tensor_flops, special_functions, barriers;
  uint64_t bytes_read, bytes_written, atomics;  // in sectors of 32 bytes, as asked of the caches
  uint64_t bytes_touched;                       // each sector once
  uint64_t shared_passes, shared_conflicts;
};

struct Launch {
  Kernel& kernel;
  std::array<unsigned, 3> grid, threads;
  int dynamic_shared;
  std::vector<Extent> tensors;  // all that it may touch
  std::mt19937& random;
  Counters count{};
  uint64_t clock = 0;

  char* global(uint64_t address, int bytes);
};

struct Mbarrier {
  int expected, pending, phase = 0;
  int64_t bytes = 0;
};
struct Barrier {
  int arrived = 0, generation = 0;
};

// 16 bytes of shared memory, as the tensor cores and TMA know them.
struct Chunk {
  uint64_t written = 0;  // when a plain store last changed it
  int writer = 0, readers = 0;
};

// Asynchronous work, in the groups that a wait counts.
template <class Work>
struct Groups {
  std::vector<Work> open;
  std::deque<std::vector<Work>> committed;

  void commit() { committed.push_back(std::exchange(open, {})); }
  void retire(size_t keep, auto&& finish) {
    for (; committed.size() > keep; committed.pop_front())
      for (const Work& work : committed.front()) finish(work);
  }
};

struct Block;

struct Warp {
  struct Path {
    int pc;
    Lanes lanes;
  };
  struct Copy {
    uint32_t to;
    const char* from;
    int bytes, valid;
  };

  Block* block;
  int index;
  std::vector<uint32_t> registers;
  std::vector<Path> paths;
  Lanes alive;
  int awaited_generation = -1;
  uint64_t fenced = 0, products_committed = 0;
  Groups<Copy> copies;
  Groups<uint32_t> products;                    // the chunks that they read
  std::array<Groups<uint32_t>, 32> copies_out;  // the same, by lane

  uint32_t* operator[](int slot) { return &registers[size_t(slot) * 32]; }
  uint64_t value(const Operand& x, int lane) {
    return (*this)[x.slot][lane] | (x.wide ? uint64_t((*this)[x.slot + 1][lane]) << 32 : 0);
  }
  uint64_t address(const Operand& x, int lane) { return value(x, lane) + x.number; }
  void put(const Operand& x, int lane, uint64_t bits) {
    (*this)[x.slot][lane] = bits;
    if (x.wide) (*this)[x.slot + 1][lane] = bits >> 32;
  }
  Counters& count();
};

struct Block {
  Launch* launch;
  std::array<unsigned, 3> id;
  std::vector<Warp> warps;
  std::vector<char> memory;
  std::vector<Chunk> chunks;
  std::array<Barrier, 16> barriers;
  std::map<uint32_t, Mbarrier> mbarriers;
  std::vector<std::function<void()>> in_flight;   // TMA loads and tcgen05 work, which finish in any order
  std::deque<std::function<void()>> tensor_work;  // the latter's, in order
  std::vector<uint32_t> tensor_memory;            // 128 lanes of 512 columns
  int turns_per_landing;                          // of what is in flight, on average, while some warp can go on
  int tensor_columns;                             // allocated

  char* shared(uint32_t address, int bytes);
  char* shared_to_write(uint32_t address, int bytes);
  const char* hold(const Warp&, uint32_t address, Groups<uint32_t>&);  // a chunk, for an asynchronous reader
  void release(uint32_t address) { --chunks[address / 16].readers; }
  Mbarrier& mbarrier(uint32_t address);
  void advance(Mbarrier&, int arrivals, int64_t bytes);
};

inline Counters& Warp::count() { return block->launch->count; }

void run(Launch&);

// Rows of `span` bytes (32, 64 or 128; 16 for none) have their chunks permuted by the address's higher bits.
inline uint32_t swizzled(uint32_t address, int span) { return address ^ (address >> 7 & (span / 16 - 1)) << 4; }

inline float from_half(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline float from_bfloat(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }
inline uint16_t to_half(float x) { return std::bit_cast<uint16_t>(_Float16(x)); }
inline uint16_t to_bfloat(float x) {
  const uint32_t bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// What cuTensorMapEncodeTiled writes. Callers may clear a bit of `flags`, to mend a driver's fault.
struct TensorMap {
  uint64_t data, flags, strides[5];
  uint32_t sizes[5], box[5];
  int rank, element_bytes, span;
  bool is_float;
};
static_assert(sizeof(TensorMap) <= 128);
