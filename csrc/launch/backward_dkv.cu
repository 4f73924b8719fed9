#include "kernels/backward_dkv.cuh"
#include "launch/common.cuh"

namespace attnmask {

// Dim, ValueDim, Groups, Parts, Step, TileSlots, StepSlots, BlocksPerSm, Suited
using Kernels = Family<DkvBlock,
                       Shape<64, 64, 1, 1, 64, 2, 2, 2, kFew | kShort>,
                       Shape<64, 64, 2, 2, 128, 1, 2, 1, kLong>,
                       Shape<96, 96, 2, 2, 64, 1, 3, 1, kFew | kShort | kLong>,
                       Shape<128, 128, 2, 2, 64, 1, 3, 1, kFew | kShort | kLong>,
                       Shape<256, 256, 2, 1, 64, 1, 2, 1, kFew | kShort | kLong>>;

std::vector<Tiling> dkv_tilings() { return Kernels::tilings(); }

static KeyGradient key_gradient(const Tensor& to, Address partial, float scale) {
  if (!to.data) return {};
  return {map_of(to, 1, kPartRows), pointer<float>(partial), to.dim, scale};
}

static hw::TensorMap wide_dq_map(const Tensor& q, Address data) {
  const int64_t head_stride = int64_t(q.length) * q.dim;
  return map_of({data, q.batch, q.heads, q.length, q.dim, q.heads * head_stride, head_stride, q.dim}, 1, kPartRows, 4);
}

void backward_dkv(const Call& call, const Backward& pass, const Launch& launch) {
  hw::use_device(call.device);
  const Tiling tiling = Kernels::tiling(launch);
  DkvParams p{};
  p.plan = view_by_key(call);
  p.schedule = start_schedule(call, launch, call.k, p.plan, tiling.parts, false);
  p.k = map_of(call.k, 1, kPartRows);
  p.v = map_of(call.v, 1, kPartRows);
  p.q = map_of(call.q, 1, tiling.step);
  p.grad_out = map_of(pass.grad_out, 1, tiling.step);
  if (pass.wide_dq) p.wide_dq = wide_dq_map(call.q, pass.wide_dq);
  p.dk = key_gradient(pass.dk, pass.partial_dk, call.scale);
  p.dv = key_gradient(pass.dv, pass.partial_dv, 1);
  p.scoring = scoring_of(call);
  p.stats = stats_of(call, pass.stats);
  p.key_rows = rows_of(call.k);
  p.delta = pointer<float>(pass.delta);
  p.group_size = call.q.heads / call.k.heads;
  p.reach = pass.reach;
  Kernels::run(call, launch, p);
}

}  // namespace attnmask
