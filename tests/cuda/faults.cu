// A kernel that squares a 64 x 64 matrix, with one of the mistakes that the emulator is there to catch.
#include <string>

#include "launch/common.cuh"
#include "parts/ring.cuh"

using namespace attnmask;

namespace {

struct Params {
  hw::TensorMap in, out;
  const float* beyond;
  std::string fault;
};

struct Block {
  Matrix<64, 64> in, out;
  Ring<1> ring;
};

void square(const Params p) {
  Block& block = hw::shared_memory<Block>();
  if (hw::thread_index() == 0) block.ring.init(1);
  hw::sync_block();
  if (hw::thread_index() >= kWarpgroup) {
    const int bytes = sizeof block.in + (p.fault == "expects too much");
    return block.ring.fill(0, bytes, [&](uint64_t* done) { block.in.load(p.in, {}, done); });
  }
  if (p.fault == "reads past the end") hw::read(p.beyond);
  if (p.fault == "shuffles with half a warp" && lane() < 16) uniform(0);
  if (p.fault != "skips the wait for a copy") block.ring.wait(0);

  float c[32] = {};
  start_dots<hw::Half>(c, block.in, block.in);
  if (p.fault != "skips the wait for a product") finish_products<0>(c);
  block.out.stage<64>([&](int i) { return hw::pack<hw::Half>(c[2 * i], c[2 * i + 1]); });
  finish_products<0>(c);
  if (p.fault != "skips the fence") hw::fence_async();
  if (p.fault != "skips the barrier") sync_group(0);
  if (hw::thread_index() != 0) return;
  hw::copy_out(block.out.panels[0], p.out, {0, 0, 0, 0});
  hw::commit_copies_out();
  if (p.fault == "reuses a slot early") block.out.zero_row(0), hw::fence_async();
  hw::wait_copies_out();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) const char* run(Address in, Address out, const char* fault) {
  static std::string error;
  auto map = [](Address data) { return map_of({data, 1, 1, 64, 64, 0, 0, 64}, 1, 64); };
  try {
    hw::launch(square, 1, block_threads(1), sizeof(Block), 0, {map(in), map(out), pointer<float>(in + 8192), fault});
    error.clear();
  } catch (const std::exception& thrown) {
    error = thrown.what();
  }
  return error.c_str();
}
