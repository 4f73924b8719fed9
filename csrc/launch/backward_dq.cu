#include "kernels/backward_dq.cuh"
#include "launch/common.cuh"

namespace attnmask {

// Dim, ValueDim, Groups, Parts, Step, TileSlots, StepSlots, BlocksPerSm, Suited
using Kernels = Family<DqBlock,
                       Shape<64, 64, 1, 1, 64, 3, 3, 2, kFew>,
                       Shape<64, 64, 3, 3, 64, 3, 4, 1, kShort | kLong>,
                       Shape<96, 96, 2, 2, 64, 2, 3, 1, kFew | kShort | kLong>,
                       Shape<128, 128, 2, 2, 64, 2, 3, 1, kFew | kShort | kLong>,
                       Shape<256, 256, 2, 2, 48, 1, 2, 1, kFew | kShort | kLong>>;

std::vector<Tiling> dq_tilings() { return Kernels::tilings(); }

void backward_dq(const Call& call, const Backward& pass, const Launch& launch) {
  hw::use_device(call.device);
  const Tiling tiling = Kernels::tiling(launch);
  DqParams p{};
  p.plan = view_by_query(call, pass.reach);
  p.schedule = start_schedule(call, launch, call.q, p.plan, tiling.parts, true);
  p.q = map_of(call.q, launch.pack, p.schedule.part_tokens);
  p.grad_out = map_of(pass.grad_out, launch.pack, p.schedule.part_tokens);
  p.dq = map_of(pass.dq, launch.pack, p.schedule.part_tokens);
  p.k = map_of(call.k, 1, tiling.step);
  p.v = map_of(call.v, 1, tiling.step);
  p.scoring = scoring_of(call);
  p.stats = stats_of(call, pass.stats);
  p.delta = pointer<float>(pass.delta);
  p.group_size = call.q.heads / call.k.heads;
  p.scale = call.scale;
  Kernels::run(call, launch, p);
}

}  // namespace attnmask
