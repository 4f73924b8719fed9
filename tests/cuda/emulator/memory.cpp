// Shared and global memory, mbarriers and the copy engine.
#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "machine.h"

namespace emulator {
namespace {

constexpr uint32_t kSharedBase = 1024;  // the system's own kilobyte comes first
constexpr char kPoison = char(0xFF);    // NaN in every format

alignas(1024) char storage[kSharedLimit];
size_t shared_size;
std::map<uintptr_t, size_t> allocations;

struct Store {
  char* to;
  char value[16];
  int bytes;
};

struct Mbarrier {
  uint32_t phase;
  int arrivals, pending;
  int64_t bytes;

  void settle() {
    if (pending == 0 && bytes == 0) pending = arrivals, ++phase;
  }
};

struct Copy {
  enum Kind { kIn, kOut, kAdd } kind;
  char* tile;
  TensorMap map;
  int at[4];
  Mbarrier* done;
  int thread;
  bool committed;
};

std::vector<Store> unfenced[1024];
std::map<const void*, Mbarrier> mbarriers;
std::vector<Copy> in_flight;

Mbarrier& mbarrier(const uint64_t* address) {
  const auto found = mbarriers.find(address);
  require(found != mbarriers.end(), "an mbarrier was not initialised");
  return found->second;
}

uint32_t box_bytes(const TensorMap& map) { return 128 * map.box[1] * map.box[2] * map.box[3]; }

void start(Copy::Kind kind, const char* tile, const TensorMap& map, const int* at, Mbarrier* done) {
  require(map.data, "a copy uses an empty tensor map");
  require(shared_address(tile, box_bytes(map)) % 1024 == 0, "a swizzled tile is not aligned to 1024 bytes");
  require(*std::min_element(at, at + 4) >= 0, "a copy starts at a negative coordinate");
  in_flight.push_back({kind, const_cast<char*>(tile), map, {at[0], at[1], at[2], at[3]}, done, self.thread, false});
}

// Moves 16 bytes; `global` is null outside the tensor.
void move(Copy::Kind kind, char* unit, char* global) {
  if (kind == Copy::kIn) {
    global ? std::memcpy(unit, global, 16) : std::memset(unit, 0, 16);
  } else if (global && kind == Copy::kOut) {
    std::memcpy(global, unit, 16);
  } else if (global) {
    for (int i = 0; i < 4; ++i) reinterpret_cast<float*>(global)[i] += reinterpret_cast<float*>(unit)[i];
  }
}

void land(size_t index) {
  const Copy copy = in_flight[index];
  in_flight.erase(in_flight.begin() + index);
  const TensorMap& map = copy.map;
  for (uint32_t line = 0; line < box_bytes(map) / 128; ++line) {
    const uint64_t at[] = {copy.at[1] + line % map.box[1], copy.at[2] + line / map.box[1] % map.box[2],
                           copy.at[3] + line / map.box[1] / map.box[2]};
    const bool inside = at[0] < map.sizes[1] && at[1] < map.sizes[2] && at[2] < map.sizes[3];
    const uintptr_t row = map.data + at[0] * map.strides[0] + at[1] * map.strides[1] + at[2] * map.strides[2];
    for (uint32_t byte = 0; byte < 128; byte += 16) {
      const uint64_t offset = copy.at[0] * map.element_bytes + byte;
      move(copy.kind, storage + swizzled(copy.tile - storage + line * 128 + byte),
           inside && offset < map.sizes[0] * map.element_bytes ? reinterpret_cast<char*>(row + offset) : nullptr);
    }
  }
  if (!copy.done) return;
  copy.done->bytes -= box_bytes(map);
  require(copy.done->bytes >= 0, "an mbarrier got more bytes than it expected");
  copy.done->settle();
}

}  // namespace

char* const shared = storage;

void reset_memory(int shared_bytes) {
  shared_size = shared_bytes;
  std::memset(storage, kPoison, shared_bytes);
  mbarriers.clear();
  in_flight.clear();
  for (auto& stores : unfenced) stores.clear();
}

void check_memory_at_exit() {
  for (const Copy& copy : in_flight)
    require(copy.kind == Copy::kIn || copy.thread != self.thread, "a thread ended with a copy still reading");
}

uint32_t shared_address(const void* pointer, size_t bytes) {
  const ptrdiff_t offset = static_cast<const char*>(pointer) - storage;
  require(offset >= 0 && offset + bytes <= shared_size, "out of bounds in shared memory");
  return kSharedBase + offset;
}

void check_global(const void* pointer, size_t bytes, size_t alignment) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  require(address % alignment == 0, "misaligned in global memory");
  auto next = allocations.upper_bound(address);
  require(next != allocations.begin() && address + bytes <= std::prev(next)->first + std::prev(next)->second,
          "out of bounds in global memory");
}

void store_until_fence(char* to, const void* value, int bytes) {
  require(shared_address(to, bytes) % bytes == 0, "misaligned in shared memory");
  Store store{to, {}, bytes};
  std::memcpy(store.value, value, bytes);
  // The store may also land early, so what was there is lost. Zeros are exempt: warpgroups clear the same rows.
  if (std::any_of(store.value, store.value + bytes, [](char c) { return c; })) std::memset(to, kPoison, bytes);
  unfenced[self.thread].push_back(store);
}

void fence() {
  for (const Store& store : unfenced[self.thread]) std::memcpy(store.to, store.value, store.bytes);
  unfenced[self.thread].clear();
}

void mbarrier_init(uint64_t* barrier, int arrivals) {
  require(shared_address(barrier, 8) % 8 == 0, "a misaligned mbarrier");
  mbarriers[barrier] = {0, arrivals, arrivals, 0};
}

void mbarrier_arrive(uint64_t* barrier, uint32_t expected_bytes) {
  Mbarrier& state = mbarrier(barrier);
  require(state.pending > 0, "an mbarrier got too many arrivals");
  require((state.bytes += expected_bytes) < 1 << 20, "an mbarrier expects too many bytes");
  --state.pending;
  state.settle();
}

void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  wait_for_change(&mbarrier(barrier).phase, 1, parity, "an mbarrier");
}

// The limits that the driver documents for cuTensorMapEncodeTiled.
void check_tensor_map(const TensorMap& map) {
  require(map.box[0] * map.element_bytes == 128, "a box's line is not the swizzle's 128 bytes");
  uint64_t extent = map.sizes[0] * map.element_bytes;
  require(extent % 16 == 0, "a row is no whole number of 16-byte units");
  for (int axis = 0; axis < 4; ++axis) {
    require(map.sizes[axis] > 0 && map.sizes[axis] <= 1ull << 32, "bad size in a tensor map");
    require(map.box[axis] > 0 && map.box[axis] <= 256, "bad box in a tensor map");
    if (axis == 0) continue;
    require(map.strides[axis - 1] % 16 == 0 && map.strides[axis - 1] < 1ull << 40, "bad stride in a tensor map");
    extent += (map.sizes[axis] - 1) * map.strides[axis - 1];
  }
  check_global(reinterpret_cast<const void*>(map.data), extent, 16);
}

void copy_in(char* to, const TensorMap& map, const int* at, uint64_t* done) {
  start(Copy::kIn, to, map, at, &mbarrier(done));
  std::memset(to, kPoison, box_bytes(map));
}

void copy_out(const char* from, const TensorMap& map, const int* at, bool add) {
  require(!add || map.element_bytes == 4, "only fp32 is added");
  start(add ? Copy::kAdd : Copy::kOut, from, map, at, nullptr);
}

void commit_copies_out() {
  for (Copy& copy : in_flight) copy.committed |= copy.thread == self.thread && copy.kind != Copy::kIn;
}

void wait_copies_out() {
  for (size_t i = in_flight.size(); i-- > 0;)
    if (in_flight[i].committed && in_flight[i].thread == self.thread) land(i);
}

// Copies out mostly stay until they are waited for, which is when a reused slot would show.
bool land_a_copy() {
  const size_t count = in_flight.size(), first = count ? random_below(count) : 0;
  for (size_t i = 0; i < count; ++i) {
    const size_t index = (first + i) % count;
    const Copy& copy = in_flight[index];
    if (copy.kind == Copy::kIn || (copy.committed && copy.at[2] % 3 == 0)) return land(index), true;
  }
  return false;
}

}  // namespace emulator

// The tests declare the memory that kernels may touch.
extern "C" __attribute__((visibility("default"))) void emulator_allow(uintptr_t start, size_t bytes) {
  auto& allocations = emulator::allocations;
  allocations.erase(allocations.lower_bound(start), allocations.lower_bound(start + bytes));
  allocations[start] = bytes;
}

extern "C" __attribute__((visibility("default"))) void emulator_forbid_all() { emulator::allocations.clear(); }
