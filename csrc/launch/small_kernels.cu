// Launches the kernels that run before and after the tiled ones.
#include "kernels/combine.cuh"
#include "kernels/finish.cuh"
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

  if (launch.order)
    hw::launch(attnmask_order_tiles, plan.batch * plan.heads, kOrderThreads, sizeof(ClassCounts), call.stream,
               OrderParams{plan, pointer<int>(launch.order), s.ticket, s.tiles, s.tile_tokens});
  else if (launch.ticket) hw::zero(launch.ticket, sizeof(int), call.stream);
  return s;
}

void check_device(int device) { hw::use_device(device); }

void combine_splits(const Call& call, const Forward& pass, int splits) {
  hw::use_device(call.device);
  const int blocks = ceil_div(pass.out.batch * pass.out.heads * pass.out.length, kCombinedRows);
  hw::launch(call.bfloat16 ? attnmask_fwd_combine<hw::BFloat16> : attnmask_fwd_combine<hw::Half>, blocks,
             kCombineThreads, 0, call.stream,
             {pass.out, stats_of(call, pass.stats), scoring_of(call).scale_log2, pointer<float>(pass.sinks),
              pointer<float>(pass.partial_out), pointer<float2>(pass.partial_stats), pointer<uint8_t>(pass.residual),
              splits});
}

void prepare_backward(const Call& call, const Backward& pass) {
  hw::use_device(call.device);
  launch_rows(call, attnmask_bwd_prepare<hw::BFloat16>, attnmask_bwd_prepare<hw::Half>, pass.out,
              {pass.out, pass.grad_out, stats_of(call, pass.stats), view_by_query(call, pass.near_span),
               pointer<float>(pass.grad_lse), pointer<uint8_t>(pass.residual), pointer<QueryRecord>(pass.records),
               pointer<float>(pass.wide_dq), scoring_of(call).scale_log2, call.q.dim});
}

void finish_backward(const Call& call, const Backward& pass, int splits) {
  hw::use_device(call.device);
  if (pass.wide_dq)
    launch_rows(call, attnmask_bwd_finish_dq<hw::BFloat16>, attnmask_bwd_finish_dq<hw::Half>, pass.dq,
                {pass.dq, pointer<float>(pass.wide_dq), call.scale, view_by_query(call, pass.near_span)});
  if (splits > 1)
    launch_rows(call, attnmask_bwd_reduce<hw::BFloat16>, attnmask_bwd_reduce<hw::Half>, call.k,
                {{pass.dk, pointer<float>(pass.partial_dk), call.scale},
                 {pass.dv, pointer<float>(pass.partial_dv), 1},
                 call.k,
                 splits});
}

}  // namespace attnmask
