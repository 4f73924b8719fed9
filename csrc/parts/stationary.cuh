// The tensors that stay put for a tile. Their slots also stage the tile's results on their way out.
#pragma once
#include "parts/ring.cuh"
#include "parts/scheduler.cuh"

namespace attnmask {

// A tensor's slots, and where they are filled from.
template <int Slots, int Parts, int Dim>
struct TileSource {
  static constexpr int kRowBytes = Matrix<kPartRows, Dim>::kRowBytes;
  Matrix<kPartRows, Dim> (&slots)[Slots][Parts];
  const hw::TensorMap& map;

  DEVICE TileSource(Matrix<kPartRows, Dim> (&slots)[Slots][Parts], const hw::TensorMap& map) : slots(slots), map(map) {}

  DEVICE void load(unsigned n, const Schedule& schedule, Place tile, uint64_t* done) const {
#pragma unroll
    for (int part = 0; part < Parts; ++part) slots[n % Slots][part].load(map, schedule.part_place(tile, part), done);
  }
};

template <int Slots>
struct TileRing : Ring<Slots> {
  // A tile without steps gets its slot, to stage its zeros, but nothing is copied in.
  template <class... Sources>
  DEVICE void load(unsigned n, const Schedule& schedule, Place tile, bool has_steps, Sources... sources) {
    const int rows = has_steps ? schedule.tile_tokens * schedule.pack : 0;
    this->fill(n, rows * (Sources::kRowBytes + ...), [&](uint64_t* done) {
      if (has_steps) (sources.load(n, schedule, tile, done), ...);
    });
  }

  // Given a spare slot, a tile's is released only once the next is under way, so that nobody waits for the copy out.
  DEVICE void tile_under_way(unsigned n) {
    if (Slots > 1 && n > 0) release_copied(n - 1);
  }
  DEVICE void tile_done(unsigned n) {
    if (Slots == 1) release_copied(n);
  }

 private:
  DEVICE void release_copied(unsigned n) {
    hw::wait_copies_out();
    this->release(n);
  }
};

}  // namespace attnmask
