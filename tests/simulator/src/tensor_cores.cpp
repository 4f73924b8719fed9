// mma.sync and wgmma. A warp multiplies 16 rows of A by all of B.
#include "operands.h"

namespace {

Format format_of(const Instruction& in) {
  if (in.types().at(0) != "f32" || !(in.has("tf32") || in.has("bf16") || in.has("f16")) || in.has_prefix("sp"))
    in.unsupported();
  return {in.has("tf32") ? 4 : 2, in.has("bf16")};
}

// Both operands are laid out as the accumulator's registers want them.
struct Factors {
  alignas(64) float a[2][16][32];  // [row / 8][k][lane]
  alignas(64) float b[64][16][4];  // [column / 8 * 2 + column % 2][k][lane % 4]
  void set_a(int row, int k, float x) { std::fill_n(&a[row / 8][k][row % 8 * 4], 4, x); }
  void set_b(int column, int k, float x) { b[column / 8 * 2 + column % 2][k][column % 8 / 2] = x; }
} factors;

void a_from_registers(Warp& warp, const std::vector<Operand>& words, Format format) {
  for (size_t word = 0; word < words.size(); ++word)
    for (int i = 0, per = format.per_word(); i < 32 * per; ++i)
      factors.set_a(i / (4 * per) + word % 2 * 8, word / 2 * 4 * per + i % (4 * per),
                    format.at(warp[words[word].slot], i));
}

void multiply(Warp& warp, const std::vector<Operand>& to, const std::vector<Operand>* added, int depth, Format format) {
  using Picks = int __attribute__((vector_size(64)));
  using Row = float __attribute__((vector_size(64)));
  using Exact = double __attribute__((vector_size(128)));
  using ExactBits = uint64_t __attribute__((vector_size(128)));
  for (size_t i = 0; i < to.size(); ++i)
    for (int half = 0; half < 2; ++half) {
      auto a = [&](int k) { return reinterpret_cast<const Row*>(factors.a[i / 2 % 2][k])[half]; };
      auto b = [&](int k) {
        constexpr Picks kRepeat = {0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
        return __builtin_shuffle(reinterpret_cast<const Row*>(factors.b[i / 4 * 2 + i % 2])[k / 4],
                                 kRepeat + k % 4 * 4);
      };
      Row sum = {};
      if (added) memcpy(&sum, warp[(*added)[i].slot] + 16 * half, sizeof sum);
      // The GPU adds a product's terms with a few spare bits, and rounds the sum toward zero.
      Exact exact = __builtin_convertvector(sum, Exact);
      for (int k = 0; k < depth; k += 4) {
        const Row four = a(k) * b(k) + a(k + 1) * b(k + 1) + (a(k + 2) * b(k + 2) + a(k + 3) * b(k + 3));
        exact += __builtin_convertvector(four, Exact);
      }
      sum = __builtin_convertvector(Exact(ExactBits(exact) >> 29 << 29), Row);
      memcpy(warp[to[i].slot] + 16 * half, &sum, sizeof sum);
    }
  warp.count().tensor_flops += 32 * to.size() * depth * format.bytes;  // TF32 runs at half the rate, so counts double
}

Action warp_product(const Instruction& in) {
  if (!in.has_prefix("m16n8")) in.unsupported();
  return [x = in.operands, format = format_of(in)](Warp& warp, Lanes) {
    const int per = format.per_word();
    a_from_registers(warp, x[1].items, format);
    for (size_t word = 0; word < x[2].items.size(); ++word)
      for (int i = 0; i < 32 * per; ++i)
        factors.set_b(i / (4 * per), word * 4 * per + i % (4 * per), format.at(warp[x[2].items[word].slot], i));
    multiply(warp, x[0].items, &x[3].items, x[2].items.size() * 4 * per, format);
  };
}

uint64_t descriptor_of(Warp& warp, const Operand& x) {
  for (int lane = 1; lane < 32; ++lane)
    if (warp.value(x, lane) != warp.value(x, 0)) throw Fault("the lanes give different descriptors");
  return warp.value(x, 0);
}

// The result appears at once, since ptxas guards the accumulator. The operands stay held until the wait.
Action warpgroup_product(const Instruction& in) {
  const auto x = in.operands;
  const Format format = format_of(in);
  const bool in_registers = !x[1].items.empty();
  if (x[4].number != 1 || x[5].number != 1) in.unsupported();
  const bool a_transposed = format.bytes == 2 && !in_registers && x[6].number,
             b_transposed = format.bytes == 2 && x.back().number;
  return [=](Warp& warp, Lanes) {
    if (in_registers) a_from_registers(warp, x[1].items, format);
    else
      from_shared(warp, warp.products, descriptor_of(warp, x[1]), a_transposed, warp.index % 4 * 16, 16, format,
                  [](int row, int k, float v) { factors.set_a(row, k, v); });
    from_shared(warp, warp.products, descriptor_of(warp, x[2]), b_transposed, 0, 2 * x[0].items.size(), format,
                [](int row, int k, float v) { factors.set_b(row, k, v); });
    multiply(warp, x[0].items, warp[x[3].slot][0] ? &x[0].items : nullptr, 32 / format.bytes, format);
  };
}

// A group is done once all four warps have issued it, so one thread may then free its operands.
void decode_wait(Instruction& in) {
  const int64_t keep = in.operands[0].number;
  auto each_of_group = [keep](Warp& warp, auto f) {
    for (int i = warp.index / 4 * 4; i < warp.index / 4 * 4 + 4; ++i) {
      Warp& other = warp.block->warps.at(i);
      f(other, int64_t(other.products_committed - warp.products_committed) + keep);
    }
  };
  in.ready = [=](Warp& warp, Lanes) {
    bool issued = true;
    each_of_group(warp, [&](Warp&, int64_t later) { issued &= later >= 0; });
    return issued;
  };
  in.act = [=](Warp& warp, Lanes) {
    each_of_group(warp, [&](Warp& other, int64_t later) {
      other.products.retire(later, [&](uint32_t at) { warp.block->release(at); });
    });
  };
}

}  // namespace

bool decode_tensor_cores(Instruction& in) {
  if (in.words[0] == "mma") in.act = warp_product(in);
  else if (in.words[0] != "wgmma") return false;
  else if (in.has("mma_async")) in.act = warpgroup_product(in);
  else if (in.has("wait_group")) decode_wait(in);
  else if (in.has("commit_group"))
    in.act = [](Warp& warp, Lanes) { warp.products.commit(), ++warp.products_committed; }, in.yields = true;
  else in.act = [](Warp&, Lanes) {};
  return in.collective = true;
}
