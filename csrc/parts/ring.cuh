// Rings of shared-memory slots that the producer fills and every consumer warp drains. `n` counts uses from 0.
// All methods but `init` are for whole warps.
#pragma once
#include "parts/threads.cuh"

namespace attnmask {

template <int Slots>
struct Ring {
  uint64_t full[Slots], empty[Slots];

  DEVICE void init(int groups) {
    for (int s = 0; s < Slots; ++s) {
      hw::mbarrier_init(full + s, 1);
      hw::mbarrier_init(empty + s, groups * kWarpgroup / kWarp);
    }
  }

  // The producer's side. `start_copies(done)` runs in one lane, and the slot is full once `bytes` have arrived.
  DEVICE void wait_empty(unsigned n) { hw::mbarrier_wait(empty + n % Slots, (n / Slots & 1) ^ 1); }
  template <class StartCopies>
  DEVICE void fill(unsigned n, uint32_t bytes, StartCopies start_copies) {
    wait_empty(n);
    hw::sync_warp();
    if (!hw::elect()) return;
    hw::mbarrier_arrive_expecting(full + n % Slots, bytes);
    start_copies(full + n % Slots);
  }

  // The consumers' side.
  DEVICE void wait(unsigned n) { hw::mbarrier_wait(full + n % Slots, n / Slots & 1); }
  DEVICE void release(unsigned n) {
    hw::sync_warp();
    if (hw::elect()) hw::mbarrier_arrive(empty + n % Slots);
  }
};

// A ring of small records that the producer warp writes itself.
template <class Record>
struct Mailbox : Ring<4> {
  Record records[4];

  DEVICE Record& operator[](unsigned n) { return records[n % 4]; }

  // A draft that is not sent may be opened again.
  DEVICE Record& draft(unsigned n) {
    wait_empty(n);
    return (*this)[n];
  }
  DEVICE void send(unsigned n) {
    hw::sync_warp();
    if (hw::elect()) hw::mbarrier_arrive(full + n % 4);
  }
  DEVICE const Record& receive(unsigned n) {
    wait(n);
    return (*this)[n];
  }
};

}  // namespace attnmask
