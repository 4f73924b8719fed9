// Launches the kernels that run before and after the tiled ones.
#include "kernels/finish.cuh"
#include "kernels/merge.cuh"
#include "kernels/order.cuh"
#include "kernels/prepare.cuh"
#include "launch/common.cuh"

namespace attnmask {

Schedule start_schedule(const Call& call, const Launch& launch, const Tensor& own, const PlanView& plan, int parts,
                        bool last_first) {
  Schedule s{};
  s.pack = launch.pack;
  s.pack_reciprocal = ceil_div(1 << 16, launch.pack);
  s.part_tokens = kPartRows / launch.pack;
  s.tile_tokens = parts * s.part_tokens;
  s.tiles = ceil_div(own.length, s.tile_tokens);
  s.units_per_batch = own.heads / launch.pack;
  s.units = own.batch * s.units_per_batch;
  s.splits = launch.splits;
  s.items = s.units * s.tiles * s.splits;
  s.section = launch.section;
  s.last_first = last_first;
  s.min_span = launch.min_span;
  s.max_span = launch.max_span;
  s.ticket = pointer<int>(launch.ticket);
  s.order = pointer<int>(launch.order);

  if (launch.ticket) hw::zero(launch.ticket, sizeof(int), call.stream);
  if (launch.order) {
    if (s.tiles > kMaxSortedTiles) throw std::invalid_argument("attnmask: too many tiles to sort");
    hw::launch(order_kernel, plan.batch * plan.heads, kOrderThreads, sizeof(TileCosts), call.stream,
               OrderParams{plan, pointer<int>(launch.order), s.tiles, s.tile_tokens});
  }
  return s;
}

void check_device(int device) { hw::use_device(device); }

void merge_splits(const Call& call, const Forward& pass, int splits) {
  hw::use_device(call.device);
  launch_rows(call, merge_kernel<hw::BFloat16>, merge_kernel<hw::Half>, pass.out,
              {pass.out, stats_of(call, pass.stats), scoring_of(call), pointer<float>(pass.sinks),
               pointer<float>(pass.partial_out), pointer<float2>(pass.partial_stats),
               pointer<uint16_t>(pass.residual), splits});
}

void prepare_backward(const Call& call, const Backward& pass) {
  hw::use_device(call.device);
  launch_rows(call, prepare_kernel<hw::BFloat16>, prepare_kernel<hw::Half>, pass.out,
              {pass.out, pass.grad_out, stats_of(call, pass.stats), view_by_query(call, pass.reach),
               pointer<float>(pass.grad_lse), pointer<uint8_t>(pass.residual), pointer<float>(pass.delta),
               pointer<float>(pass.wide_dq), call.q.dim});
}

void finish_backward(const Call& call, const Backward& pass, int splits) {
  hw::use_device(call.device);
  auto finish = [&](const Tensor& to, Address from, int count, float scale, bool far_only) {
    if (!from) return;
    launch_rows(call, finish_kernel<hw::BFloat16>, finish_kernel<hw::Half>, to,
                {to, pointer<float>(from), count, scale, far_only, view_by_query(call, pass.reach)});
  };
  finish(pass.dq, pass.wide_dq, 1, call.scale, true);
  finish(pass.dk, pass.partial_dk, splits, call.scale, false);
  finish(pass.dv, pass.partial_dv, splits, 1, false);
}

}  // namespace attnmask
