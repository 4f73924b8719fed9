// The compile-time sizes of a tiled kernel.
#pragma once
#include "api.h"
#include "parts/threads.cuh"

namespace attnmask {

// The work that a tiling suits, as in api.h.
enum Suits { kFew = 1, kShort = 2, kLong = 4, kAny = 7 };

// Dim, ValueDim       Upper bounds on the head sizes: TMA pads smaller ones with zeros on the way in.
// Groups, Parts       Consumer warpgroups, and the tile's rows in units of 64.
// BlockN              Streamed tokens per step.
// TileStages, Stages  How many tiles, and steps, shared memory holds at once.
template <int Dim, int ValueDim, int Groups, int Parts, int BlockN, int TileStages, int Stages, int BlocksPerSm,
          int Suited>
struct Shape {
  static_assert(ValueDim <= Dim, "the output leaves through q's stage");
  static constexpr int kDim = Dim, kValueDim = ValueDim, kGroups = Groups, kParts = Parts, kBlockN = BlockN;
  static constexpr int kTileStages = TileStages, kStages = Stages;
  static constexpr int kThreads = block_threads(Groups), kBlocksPerSm = BlocksPerSm;
  static constexpr Tiling kTiling = {
      Dim, ValueDim, Parts, kPartRows, BlockN, BlocksPerSm, bool(Suited & kFew), bool(Suited & kShort), bool(Suited & kLong)};
};

}  // namespace attnmask
