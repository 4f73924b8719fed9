// What the dq and the dk and dv kernels have in common: their parameters, and a step's way to the logits' gradients.
#pragma once
#include "kernels/tiled.cuh"
#include "parts/softmax.cuh"
#include "parts/stationary.cuh"

namespace attnmask {

struct BackwardParams {
  hw::TensorMap q, k, v, grad_out;
  Schedule schedule;
  PlanView plan;
  Scoring scoring;
  RowIndex query_rows;
  const QueryRecord* records;
  int group_size;
};

// One side's factors of the scores, and of the weights' gradients: q and grad_out, or k and v.
template <int Rows, int Dim>
struct Side {
  Matrix<Rows, Dim>&for_scores, &for_grads;
};

// Gives a step's weights and, `WithGrads`, its logits' gradients.
template <class T, bool WithGrads, int N, int Dim, class Queries>
DEVICE void pair_gradients(float (&weights)[N / 2], float (&grads)[N / 2], Side<kPartRows, Dim> own,
                           Side<N, Dim> streamed, Queries& queries, const Scoring& scoring, const RowMask& mask,
                           const HeldStep<N>& step, int group) {
  clear_dead(step, group, streamed.for_scores, streamed.for_grads);
  start_dots<T>(weights, own.for_scores, streamed.for_scores);
  if constexpr (WithGrads) start_dots<T>(grads, own.for_grads, streamed.for_grads);
  finish_products<WithGrads>(weights);
  scoring.to_scores(weights);
  const Seen<N> seen = mask.apply(weights, step);
  if constexpr (WithGrads) softmax_backward(weights, grads, seen, scoring, queries);
  else recompute_weights(weights, seen, scoring, queries);
}

}  // namespace attnmask
