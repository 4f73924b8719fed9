// Runs a launch. Warps take turns in a random order and each runs until it must wait, so a missing barrier shows.
#include <algorithm>
#include <numeric>

#include "machine.h"

namespace {

constexpr size_t kResidentBlocks = 3;  // enough for races between blocks

uint32_t special(const Warp& warp, const std::string& name, unsigned lane) {
  const Launch& launch = *warp.block->launch;
  if (name == "%laneid") return lane;
  const int axis = name.back() - 'x';
  if (name.starts_with("%ctaid")) return warp.block->id[axis];
  if (name.starts_with("%nctaid")) return launch.grid[axis];
  if (name.starts_with("%ntid")) return launch.threads[axis];
  unsigned thread = warp.index * 32 + lane;
  for (int inner = 0; inner < axis; ++inner) thread /= launch.threads[inner];
  return thread % launch.threads[axis];
}

void start(Block& block, Launch& launch, uint64_t number) {
  const Kernel& kernel = launch.kernel;
  const auto [x, y, z] = launch.grid;
  const int threads = launch.threads[0] * launch.threads[1] * launch.threads[2];
  block.launch = &launch;
  block.id = {unsigned(number % x), unsigned(number / x % y), unsigned(number / x / y)};
  block.memory.assign(kernel.dynamic_start + launch.dynamic_shared, kPoison);
  block.chunks.assign(block.memory.size() / 16 + 1, {});
  block.barriers = {};
  block.mbarriers.clear();
  block.tensor_columns = 0;
  block.turns_per_landing = launch.random() % 2 ? 4 : 1024;  // late landings show a missing wait
  block.warps.resize((threads + 31) / 32);
  for (int index = 0; Warp& warp : block.warps) {
    const Lanes lanes = ~0u >> std::max(0, 32 * (index + 1) - threads);
    if (warp.registers.empty()) {
      warp.registers.assign(size_t(kernel.slots) * 32, ~0u);
      for (auto [value, slot] : kernel.constants)
        std::fill_n(warp[slot], 32, value), std::fill_n(warp[slot + 1], 32, value >> 32);
    }
    warp.block = &block, warp.index = index++, warp.paths = {{0, lanes}}, warp.alive = lanes;
    warp.copies = {}, warp.products = {}, warp.fenced = warp.products_committed = 0;
    for (auto& [name, slot] : kernel.specials)
      for (int lane = 0; lane < 32; ++lane) warp[slot][lane] = special(warp, name, lane);
  }
}

Lanes guarded(Warp& warp, const Instruction& in, Lanes lanes) {
  if (!in.guard) return lanes;
  const uint32_t* guard = warp[in.guard];
  Lanes set = 0;
  for (unsigned lane = 0; lane < 32; ++lane) set |= Lanes(guard[lane] != 0) << lane;
  return lanes & (in.guard_negated ? ~set : set);
}

std::string place(const Warp& warp, const Instruction& in) {
  return "\n  block " + std::to_string(warp.block->id[0]) + ", warp " + std::to_string(warp.index) + ", " + in.source +
         ": " + in.text;
}

// Lanes that have diverged run lowest instruction first, and join where they meet.
void join(std::vector<Warp::Path>& paths) {
  std::erase_if(paths, [](auto& path) { return !path.lanes; });
  std::ranges::sort(paths, {}, &Warp::Path::pc);
  for (size_t i = paths.size(); i-- > 1;)
    if (paths[i].pc == paths[i - 1].pc) paths[i - 1].lanes |= paths[i].lanes, paths.erase(paths.begin() + i);
}

// Returns whether the warp got anywhere.
bool take_turn(Warp& warp) {
  auto& code = warp.block->launch->kernel.code;
  bool moved = false;
  for (size_t which = 0; which < warp.paths.size();) {
    Warp::Path& path = warp.paths[which];
    Instruction& in = code[path.pc];
    const Lanes lanes = guarded(warp, in, path.lanes);
    try {
      if ((in.collective && path.lanes != warp.alive) || (in.ready && lanes && !in.ready(warp, lanes))) {
        ++which;
        continue;
      }
      if (in.flow == Instruction::kNext && lanes) in.act(warp, lanes);
    } catch (const Fault& fault) {
      throw Fault(fault.what() + place(warp, in));
    }
    ++in.runs, ++path.pc, moved = true, which = 0;
    if (in.flow != Instruction::kNext) {
      path.lanes &= ~lanes;
      if (in.flow == Instruction::kBranch) warp.paths.push_back({in.target, lanes});
      else warp.alive &= ~lanes;
    }
    if (in.flow != Instruction::kNext || warp.paths.size() > 1) join(warp.paths);
    if (in.yields) break;
  }
  return moved;
}

void land_one_copy(Block& block) {
  std::swap(block.in_flight[block.launch->random() % block.in_flight.size()], block.in_flight.back());
  block.in_flight.back()();
  block.in_flight.pop_back();
}

// Returns whether the block is still running.
bool take_turn(Block& block) {
  auto& random = block.launch->random;
  if (!block.in_flight.empty() && random() % block.turns_per_landing == 0) land_one_copy(block);
  const size_t first = random(), count = block.warps.size();
  for (size_t i = 0; i < count; ++i)
    if (take_turn(block.warps[(first + i) % count])) return true;
  std::string stuck;
  for (Warp& warp : block.warps)
    for (auto path : warp.paths) stuck += place(warp, block.launch->kernel.code[path.pc]);
  if (!block.in_flight.empty()) {
    if (stuck.empty()) throw Fault("a block ended with a load or a product in flight");
    return land_one_copy(block), true;
  }
  if (!stuck.empty()) throw Fault("deadlock" + stuck);
  for (Warp& warp : block.warps)
    for (auto& out : warp.copies_out) {
      out.commit();
      out.retire(0, [](uint32_t) { throw Fault("a block ended while TMA was reading its shared memory"); });
    }
  return false;
}

}  // namespace

void run(Launch& launch) {
  std::vector<uint64_t> waiting(uint64_t(launch.grid[0]) * launch.grid[1] * launch.grid[2]);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::ranges::shuffle(waiting, launch.random);
  std::vector<std::unique_ptr<Block>> resident;
  for (; resident.size() < kResidentBlocks && !waiting.empty(); waiting.pop_back())
    start(*resident.emplace_back(new Block), launch, waiting.back());
  while (!resident.empty()) {
    const auto block = resident.begin() + launch.random() % resident.size();
    if (take_turn(**block)) continue;
    if (waiting.empty()) resident.erase(block);
    else start(**block, launch, waiting.back()), waiting.pop_back();
  }
}
