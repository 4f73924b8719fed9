// The tensors that stay put for a tile. Their stages also hold the tile's results on their way out.
#pragma once
#include "parts/pipeline.cuh"
#include "parts/scheduler.cuh"

namespace attnmask {

// A tensor's stages, and where they are filled from.
template <int Stages, int Parts, int Dim>
struct TileSource {
  using Part = Matrix<kPartRows, Dim>;
  Part (&stages)[Stages][Parts];
  const hw::TensorMap& map;

  DEVICE TileSource(Part (&stages)[Stages][Parts], const hw::TensorMap& map) : stages(stages), map(map) {}

  DEVICE void load(unsigned n, const Schedule& schedule, Place tile, uint64_t* done) const {
#pragma unroll
    for (int part = 0; part < Parts; ++part) stages[n % Stages][part].load(map, schedule.part_place(tile, part), done);
  }
};

template <int Stages>
struct TilePipeline : Pipeline<Stages> {
  // A tile without steps gets its stage, for its zeros to pass through, but nothing is loaded.
  template <class... Sources>
  DEVICE void load(unsigned n, const Schedule& schedule, Place tile, bool has_steps, Sources... sources) {
    const int rows = has_steps ? schedule.tile_tokens * schedule.pack : 0;
    this->fill(n, rows * (Sources::Part::kRowBytes + ...), [&](uint64_t* done) {
      if (has_steps) (sources.load(n, schedule, tile, done), ...);
    });
  }

  // Given a spare stage, a tile's is released only once the next is under way, so that nobody waits for its store.
  DEVICE void tile_under_way(unsigned n) {
    if (Stages > 1 && n > 0) release_stored(n - 1);
  }
  DEVICE void tile_done(unsigned n) {
    if (Stages == 1) release_stored(n);
  }

 private:
  DEVICE void release_stored(unsigned n) {
    hw::tma_wait_stores();
    this->release(n);
  }
};

}  // namespace attnmask
