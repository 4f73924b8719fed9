#include "kernels/forward.cuh"
#include "launch/common.cuh"

namespace attnmask {

// Dim, ValueDim, Groups, Parts, BlockN, TileStages, Stages, BlocksPerSm, Suited
using Kernels = Family<ForwardBlock,
                       Shape<64, 64, 1, 1, 64, 2, 3, 3, kFew | kShort>,
                       Shape<64, 64, 3, 3, 112, 2, 4, 1, kLong>,
                       Shape<80, 80, 3, 3, 64, 2, 4, 1, kShort>,
                       Shape<96, 96, 3, 3, 64, 2, 4, 1, kShort>,
                       Shape<96, 96, 2, 2, 160, 2, 2, 1, kLong>,
                       Shape<128, 128, 1, 1, 64, 2, 2, 2, kFew>,
                       Shape<128, 128, 3, 3, 64, 2, 4, 1, kShort>,
                       Shape<128, 128, 2, 2, 160, 2, 2, 1, kLong>,
                       Shape<192, 128, 2, 2, 128, 1, 2, 1, kAny>,
                       Shape<256, 256, 1, 1, 64, 2, 2, 1, kFew>,
                       Shape<256, 256, 2, 2, 80, 1, 2, 1, kShort | kLong>>;

std::vector<Tiling> forward_tilings() { return Kernels::tilings(); }

void forward(const Call& call, const Forward& pass, const Launch& launch) {
  hw::use_device(call.device);
  const Tiling tiling = Kernels::tiling(launch);
  ForwardParams p{};
  p.plan = view_by_query(call);
  p.schedule = start_schedule(call, launch, call.q, p.plan, tiling.parts, true);
  p.q = map_of(call.q, launch.pack, p.schedule.part_tokens);
  p.out = map_of(pass.out, launch.pack, p.schedule.part_tokens);
  p.k = map_of(call.k, 1, tiling.block_n);
  p.v = map_of(call.v, 1, tiling.block_n);
  p.scoring = scoring_of(call);
  p.stats = stats_of(call, pass.stats);
  p.sinks = pointer<float>(pass.sinks);
  p.residual = pointer<uint8_t>(pass.residual);
  p.partial_out = pointer<float>(pass.partial_out);
  p.partial_stats = pointer<float2>(pass.partial_stats);
  p.group_size = call.q.heads / call.k.heads;
  p.value_dim = call.v.dim;
  Kernels::run(call, launch, p);
}

}  // namespace attnmask
