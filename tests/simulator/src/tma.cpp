// Hopper's bulk copies. A load's destination holds poison until the scheduler lets it land.
#include "machine.h"

namespace {

// 16 bytes of a box, of which `valid` lie inside the tensor.
struct Piece {
  uint32_t shared;
  char* global;
  int valid;
};

std::vector<Piece> box_pieces(Warp& warp, const Operand& where, uint32_t shared, int lane, bool stores) {
  const uint64_t address = warp.address(where, lane);
  if (address % 64 || shared % 128) throw Fault("a tensor map needs 64-byte alignment, and its shared memory 128");
  const auto& map = *reinterpret_cast<const TensorMap*>(address);
  if (int(where.items.size()) != map.rank) throw Fault("the copy's rank is not its tensor map's");
  int64_t origin[5], rows = 1;
  for (int axis = 0; axis < map.rank; ++axis) {
    origin[axis] = int32_t(warp.value(where.items[axis], lane));
    if (stores && origin[axis] < 0) throw Fault("a store's coordinates may not be negative");
    if (axis) rows *= map.box[axis];
  }
  if (origin[0] * map.element_bytes % 16) throw Fault("a box must start at a multiple of 16 bytes");
  const int row_bytes = map.box[0] * map.element_bytes;
  if (map.span > 16 && row_bytes != map.span)
    throw Fault("the simulator lacks rows that are shorter than their swizzle");
  std::vector<Piece> pieces;
  for (int row = 0; row < rows; ++row) {
    uint64_t start = map.data;
    bool inside = true;
    for (int axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t at = origin[axis] + rest % map.box[axis];
      inside &= 0 <= at && at < map.sizes[axis], start += at * map.strides[axis];
    }
    for (int byte = 0; byte < row_bytes; byte += 16) {
      const int64_t at = origin[0] * map.element_bytes + byte, left = int64_t(map.sizes[0]) * map.element_bytes - at;
      const int valid = inside && at >= 0 ? std::clamp<int64_t>(left, 0, 16) : 0;
      pieces.push_back({swizzled(shared + row * row_bytes + byte, map.span),
                        valid ? warp.block->launch->global(start + at, valid) : nullptr, valid});
    }
  }
  return pieces;
}

std::vector<Piece> flat_pieces(Warp& warp, uint64_t global, uint32_t shared, uint32_t bytes) {
  if ((global | shared | bytes) % 16) throw Fault("a bulk copy needs multiples of 16 bytes");
  std::vector<Piece> pieces;
  for (uint32_t at = 0; at < bytes; at += 16)
    pieces.push_back({shared + at, warp.block->launch->global(global + at, 16), 16});
  return pieces;
}

void load(Warp& warp, const std::vector<Piece>& pieces, uint32_t barrier) {
  Block& block = *warp.block;
  for (const Piece& piece : pieces)
    memset(block.shared_to_write(piece.shared, 16), kPoison, 16), warp.count().bytes_read += piece.valid;
  block.in_flight.push_back([&block, pieces, barrier] {
    for (const Piece& piece : pieces) {
      char* to = block.shared_to_write(piece.shared, 16);
      memset(to, 0, 16), memcpy(to, piece.global, piece.valid);
    }
    block.advance(block.mbarrier(barrier), 0, -16 * int64_t(pieces.size()));
  });
}

void store(Warp& warp, const std::vector<Piece>& pieces, int lane, bool adds) {
  for (const Piece& piece : pieces) {
    const char* from = warp.block->hold(warp, piece.shared, warp.copies_out[lane]);
    if (!adds) memcpy(piece.global, from, piece.valid);
    else
      for (int i = 0; i < piece.valid / 4; ++i)
        reinterpret_cast<float*>(piece.global)[i] += reinterpret_cast<const float*>(from)[i];
    warp.count().bytes_written += piece.valid;
  }
}

Action copy(const Instruction& in) {
  const bool loads = in.has_prefix("mbarrier"), boxed = in.has("tensor"), adds = in.has("reduce");
  if (in.has_prefix("multicast") || in.has_prefix("im2col") || (adds && !(in.has("add") && (boxed || in.has("f32")))))
    in.unsupported();
  return [=, x = in.operands](Warp& warp, Lanes lanes) {
    EACH_LANE(lane, lanes) {
      const uint32_t shared = warp.address(x[!loads], lane);
      if (adds && boxed && !reinterpret_cast<const TensorMap*>(warp.address(x[0], lane))->is_float)
        throw Fault("the simulator adds only fp32");
      const auto pieces = boxed ? box_pieces(warp, x[loads], shared, lane, !loads)
                                : flat_pieces(warp, warp.address(x[loads], lane), shared, warp.value(x[2], lane));
      if (loads) load(warp, pieces, warp.address(x[boxed ? 2 : 3], lane));
      else store(warp, pieces, lane, adds);
    }
  };
}

}  // namespace

bool decode_tma(Instruction& in) {
  if (in.words[0] != "cp" || !in.has("bulk")) return false;
  if (in.has("prefetch")) in.act = [](Warp&, Lanes) {};
  else if (in.has("commit_group"))
    in.act = [](Warp& warp, Lanes lanes) { EACH_LANE(lane, lanes) warp.copies_out[lane].commit(); };
  else if (in.has("wait_group"))
    in.act = [keep = in.operands[0].number](Warp& warp, Lanes lanes) {
      EACH_LANE(lane, lanes) warp.copies_out[lane].retire(keep, [&](uint32_t at) { warp.block->release(at); });
    };
  else in.act = copy(in);
  return true;
}
