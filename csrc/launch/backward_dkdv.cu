#include "kernels/backward_dkdv.cuh"
#include "launch/common.cuh"

namespace attnmask {

// Dim, ValueDim, Groups, Parts, BlockN, TileStages, Stages, BlocksPerSm, Suited
using Kernels = Family<DkdvBlock,
                       Shape<64, 64, 1, 1, 64, 2, 2, 2, kFew | kShort>,
                       Shape<64, 64, 2, 2, 128, 1, 2, 1, kLong>,
                       Shape<80, 80, 2, 2, 64, 1, 3, 1, kAny>,
                       Shape<96, 96, 2, 2, 64, 1, 3, 1, kAny>,
                       Shape<128, 128, 2, 2, 64, 1, 3, 1, kAny>,
                       Shape<256, 256, 2, 1, 64, 1, 2, 1, kAny>>;

std::vector<Tiling> dkdv_tilings() { return Kernels::tilings(); }

static KeyGradient key_gradient(const Tensor& to, Address partial) {
  if (!to.data) return {};
  return {map_of(to, 1, kPartRows), pointer<float>(partial), to.dim};
}

static hw::TensorMap wide_dq_map(const Tensor& q, Address data) {
  const int pitch = wide_dq_pitch(q.dim);
  const int64_t head_stride = int64_t(q.length) * pitch;
  return map_of({data, q.batch, q.heads, q.length, pitch, q.heads * head_stride, head_stride, pitch}, 1, kPartRows, 4);
}

void backward_dkdv(const Call& call, const Backward& pass, const Launch& launch) {
  hw::use_device(call.device);
  const Tiling tiling = Kernels::tiling(launch);
  DkdvParams p{};
  p.plan = view_by_key(call);
  p.schedule = start_schedule(call, launch, call.k, p.plan, tiling.parts, false);
  describe_backward(p, call, pass, 1, tiling.block_n, kPartRows);
  if (pass.wide_dq) p.wide_dq = wide_dq_map(call.q, pass.wide_dq);
  p.dk = key_gradient(pass.dk, pass.partial_dk);
  p.dv = key_gradient(pass.dv, pass.partial_dv);
  p.key_rows = rows_of(call.k);
  p.scale = call.scale;
  p.near_span = pass.near_span;
  Kernels::run(call, launch, p);
}

}  // namespace attnmask
