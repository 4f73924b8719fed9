// The compile-time sizes of a tiled kernel.
#pragma once
#include "api.h"
#include "parts/threads.cuh"

namespace attnmask {

// Dim, ValueDim  Upper bounds on the head sizes: the copy engine pads smaller ones with zeros on the way in.
// Groups, Parts  Consumer warpgroups, and the tile's rows in units of 64.
// Step           Streamed tokens per step.
// TileSlots, StepSlots  How many tiles, and steps, shared memory holds at once.
template <int Dim, int ValueDim, int Groups, int Parts, int Step, int TileSlots, int StepSlots, int BlocksPerSm,
          int Suited>
struct Shape {
  static_assert(ValueDim <= Dim, "the output is staged in q's slot");
  static constexpr int kDim = Dim, kValueDim = ValueDim, kGroups = Groups, kParts = Parts, kStep = Step;
  static constexpr int kTileSlots = TileSlots, kStepSlots = StepSlots;
  static constexpr int kThreads = block_threads(Groups), kBlocksPerSm = BlocksPerSm;
  static constexpr Tiling kTiling = {Dim, ValueDim, Parts, Step, BlocksPerSm, Suited};
};

}  // namespace attnmask
