// Stages of shared memory that the producer fills and every consumer warp drains. `n` counts uses from 0.
// All methods but `init` are for whole warps.
#pragma once
#include "parts/threads.cuh"

namespace attnmask {

template <int Stages>
struct Pipeline {
  uint64_t full[Stages], empty[Stages];

  DEVICE void init(int groups) {
    for (int s = 0; s < Stages; ++s) {
      hw::mbarrier_init(full + s, 1);
      hw::mbarrier_init(empty + s, groups * kWarpgroup / kWarp);
    }
  }

  // The producer's side. `start_loads(done)` runs in one lane, and the stage is full once `bytes` have arrived.
  // What the warp has stored to shared memory before reaches the consumers with it.
  DEVICE void wait_empty(unsigned n) { hw::mbarrier_wait(empty + n % Stages, (n / Stages & 1) ^ 1); }
  template <class StartLoads>
  DEVICE void fill(unsigned n, uint32_t bytes, StartLoads start_loads) {
    wait_empty(n);
    hw::sync_warp();
    if (!hw::elect()) return;
    hw::mbarrier_arrive_expecting(full + n % Stages, bytes);
    start_loads(full + n % Stages);
  }

  // The consumers' side.
  DEVICE void wait(unsigned n) { hw::mbarrier_wait(full + n % Stages, n / Stages & 1); }
  DEVICE void release(unsigned n) {
    hw::sync_warp();
    hw::mbarrier_arrive(empty + n % Stages);
  }
};

// A pipeline of small records that the producer warp writes itself.
template <class Record>
struct Mailbox : Pipeline<4> {
  Record records[4];

  // A draft that is not sent may be opened again.
  DEVICE Record& draft(unsigned n) {
    wait_empty(n);
    return records[n % 4];
  }
  DEVICE void send(unsigned n) {
    hw::sync_warp();
    hw::mbarrier_arrive(full + n % 4);
  }
  DEVICE const Record& receive(unsigned n) {
    wait(n);
    return records[n % 4];
  }
};

}  // namespace attnmask
