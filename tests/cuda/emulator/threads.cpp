// Fibers, their scheduler, and the ways in which they meet.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <random>
#include <stdexcept>
#include <vector>

#include "machine.h"

namespace emulator {

Identity self;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 256 * 1024, kRegisterFile = 65536;

struct Fiber {
  jmp_buf context;
  std::unique_ptr<char[]> stack;
  bool fresh, done;
  const uint32_t* word;
  uint32_t mask, stale;
  const char* what;

  bool can_run() const { return !done && (!word || (*word & mask) != stale); }
};

struct Warp {
  uint64_t values[2][kWarp];  // two, since a lane may reach the next exchange while others still read this one
  uint32_t round;
  int arrived, registers;
  const char* what;
  uint32_t eagerness;
};

struct NamedBarrier {
  uint32_t round;
  int arrived, expected;
};

Fiber fibers[kMaxThreads];
Warp warps[kMaxThreads / kWarp];
NamedBarrier barriers[kNamedBarriers + kMaxThreads / 128];
jmp_buf scheduler;
const std::function<void()>* body;
std::string failure;
std::mt19937 generator;
int thread_count, free_registers;
uint32_t register_releases;

void park() {
  if (!_setjmp(fibers[self.thread].context)) _longjmp(scheduler, 1);
}

// Fibers outlive blocks, which spares the system calls that starting one takes.
void fiber_main() {
  for (;;) {
    try {
      (*body)();
      check_products_at_exit();
      check_memory_at_exit();
    } catch (const std::exception& error) {
      failure = "block " + std::to_string(self.block) + ", thread " + std::to_string(self.thread) + ": " + error.what();
    }
    fibers[self.thread].done = true;
    park();
  }
}

void resume(int thread) {
  Fiber& fiber = fibers[thread];
  self.thread = thread;
  fiber.word = nullptr;
  if (_setjmp(scheduler)) return;
  if (fiber.stack && !fiber.fresh) _longjmp(fiber.context, 1);
  fiber.stack.reset(new char[kStackBytes]);
  fiber.fresh = false;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

bool run_warp(int warp) {
  bool ran = false;
  const int flip = random_below(2) * (kWarp - 1);
  for (int lane = 0; lane < kWarp && failure.empty(); ++lane) {
    const int thread = warp * kWarp + (lane ^ flip);
    if (fibers[thread].can_run()) resume(thread), ran = true;
  }
  return ran;
}

std::string describe_deadlock() {
  std::string report = "deadlock in block " + std::to_string(self.block) + ":";
  for (int t = 0; t < thread_count; ++t)
    if (!fibers[t].done && (t % kWarp == 0 || fibers[t].what != fibers[t - 1].what))
      report += " thread " + std::to_string(t) + " at " + fibers[t].what + ";";
  return report;
}

void run_block() {
  const int warp_count = thread_count / kWarp, registers = std::min(kRegisterFile / thread_count / 8 * 8, 255);
  free_registers = 0;
  std::fill(std::begin(barriers), std::end(barriers), NamedBarrier{});
  for (int w = 0; w < warp_count; ++w) warps[w] = {.registers = registers};
  for (int t = 0; t < thread_count; ++t) fibers[t].done = false, fibers[t].word = nullptr;

  // Lopsided, changing speeds let one warp, or the copy engine, get as far ahead as the barriers allow.
  uint32_t engine_eagerness = 0;
  for (int round = 0; failure.empty(); ++round) {
    if (round % 256 == 0) {
      for (int w = 0; w < warp_count; ++w) warps[w].eagerness = random_below(3) ? 16 : random_below(2);
      engine_eagerness = random_below(2) ? 16 : 0;
    }
    bool moved = random_below(16) < engine_eagerness && land_a_copy();
    for (int w = 0; w < warp_count; ++w)
      if (random_below(16) < warps[w].eagerness) moved |= run_warp(w);
    const int start = random_below(warp_count + 1);
    for (int i = 0; !moved && i <= warp_count; ++i) {
      const int who = (start + i) % (warp_count + 1);
      moved = who == warp_count ? land_a_copy() : run_warp(who);
    }
    if (moved || !failure.empty()) continue;
    if (!std::all_of(fibers, fibers + thread_count, [](const Fiber& f) { return f.done; }))
      failure = describe_deadlock();
    return;
  }
}

}  // namespace

void fail(const std::string& message) { throw std::runtime_error(message); }

uint32_t random_below(uint32_t bound) { return generator() % bound; }

int block_threads() { return thread_count; }

void run_grid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel) {
  require(blocks > 0 && threads > 0 && threads <= kMaxThreads && threads % kWarp == 0, "bad launch size");
  require(shared_bytes <= kSharedLimit, "too much shared memory");
  body = &kernel;
  thread_count = threads;
  failure.clear();
  const int first = random_below(blocks);
  for (int i = 0; i < blocks && failure.empty(); ++i) {
    self = {0, (first + i) % blocks, blocks};
    reset_memory(shared_bytes);
    reset_products();
    run_block();
  }
  if (failure.empty()) return;
  for (Fiber& fiber : fibers) fiber.fresh = true;
  fail(failure);
}

void wait_for_change(const uint32_t* word, uint32_t mask, uint32_t stale, const char* what) {
  Fiber& fiber = fibers[self.thread];
  fiber.word = word, fiber.mask = mask, fiber.stale = stale, fiber.what = what;
  park();
}

const uint64_t* exchange(uint64_t value, const char* what) {
  Warp& warp = warps[self.thread / kWarp];
  const uint32_t round = warp.round;
  if (warp.arrived && warp.what != what) fail(std::string("a warp is split between ") + warp.what + " and " + what);
  warp.what = what;
  warp.values[round % 2][self.thread % kWarp] = value;
  if (++warp.arrived == kWarp) warp.arrived = 0, ++warp.round;
  else wait_for_change(&warp.round, ~0u, round, what);
  return warp.values[round % 2];
}

void named_barrier(int id, int threads, bool wait) {
  require(0 <= id && id < int(std::size(barriers)) && threads % kWarp == 0, "bad named barrier");
  NamedBarrier& barrier = barriers[id];
  exchange(0, "a named barrier's entry");
  const uint32_t round = barrier.round;
  if (self.thread % kWarp == 0) {
    require(!barrier.arrived || barrier.expected == threads, "warps disagree on a named barrier's size");
    barrier.expected = threads;
    if ((barrier.arrived += kWarp) == threads) barrier.arrived = 0, ++barrier.round;
  }
  const uint32_t joined = exchange(round, "a named barrier's round")[0];
  if (wait) wait_for_change(&barrier.round, ~0u, joined, "a named barrier");
}

void set_registers(int count, bool grow) {
  Warp& warp = warps[self.thread / kWarp];
  require(thread_count % 128 == 0 && count % 8 == 0 && count >= 24 && count <= 256, "bad setmaxnreg");
  if (self.thread % kWarp == 0) {
    require(grow ? count >= warp.registers : count <= warp.registers, "setmaxnreg goes the wrong way");
    while (count - warp.registers > free_registers)
      wait_for_change(&register_releases, ~0u, register_releases, "setmaxnreg");
    free_registers -= count - warp.registers;
    warp.registers = count;
    ++register_releases;
  }
  exchange(0, "setmaxnreg's end");
}

}  // namespace emulator
