#include "kernels/backward_dq.cuh"
#include "launch/common.cuh"

namespace attnmask {

// Dim, ValueDim, Groups, Parts, BlockN, TileStages, Stages, BlocksPerSm, Suited
using Kernels = Family<DqBlock,
                       Shape<64, 64, 1, 1, 64, 3, 3, 2, kFew>,
                       Shape<64, 64, 3, 3, 64, 3, 4, 1, kShort | kLong>,
                       Shape<80, 80, 2, 2, 64, 2, 3, 1, kAny>,
                       Shape<96, 96, 2, 2, 64, 2, 3, 1, kAny>,
                       Shape<128, 128, 2, 2, 64, 2, 3, 1, kAny>,
                       Shape<256, 256, 2, 2, 48, 1, 2, 1, kAny>>;

std::vector<Tiling> dq_tilings() { return Kernels::tilings(); }

void backward_dq(const Call& call, const Backward& pass, const Launch& launch) {
  hw::use_device(call.device);
  const Tiling tiling = Kernels::tiling(launch);
  DqParams p{};
  p.plan = view_by_query(call, pass.near_span);
  p.schedule = start_schedule(call, launch, call.q, p.plan, tiling.parts, true);
  describe_backward(p, call, pass, launch.pack, p.schedule.part_tokens, tiling.block_n);
  p.dq = map_of(pass.dq, launch.pack, p.schedule.part_tokens);
  p.scale = call.scale;
  Kernels::run(call, launch, p);
}

}  // namespace attnmask
