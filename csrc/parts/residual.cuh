// The eight bits of the output that rounding drops, as attnmask/core/residual.py defines them.
#pragma once
#include "parts/threads.cuh"

namespace attnmask {

template <class T>
constexpr int kResidualShift = std::is_same_v<T, hw::Half> ? 5 : 8;

// `earlier << 16`, with the residuals of two values below it.
template <class T>
DEVICE uint32_t shift_in_residuals(uint32_t earlier, float low, float high) {
  const float2 rounded = hw::unpack<T>(hw::pack<T>(low, high));
  auto byte = [](float exact, float kept) {
    return int(__float_as_uint(exact) - __float_as_uint(kept)) >> kResidualShift<T>;
  };
  return hw::shift_in_bytes(earlier, byte(high, rounded.y), byte(low, rounded.x));
}

// Writes those of row `r` of an accumulator, unless `to` is null. The four lanes of a row trade their pairs of bytes,
// so that each stores eight and together they fill a sector. For a whole warp.
template <class T, int Count>
DEVICE void write_residuals(uint8_t* to, int dim, const float (&out)[Count], int r) {
  const int own = lane() % 4;
  const bool upper = own >= 2, odd = own % 2;
  auto two_octets = [&](int e) {
    if (e >= Count) return 0u;
    return shift_in_residuals<T>(shift_in_residuals<T>(0, out[e + 4], out[e + 5]), out[e], out[e + 1]);
  };
#pragma unroll
  for (int e = 2 * r; e < Count; e += 16) {
    const uint32_t first = two_octets(e), second = two_octets(e + 8);
    const uint32_t mine = upper ? second : first, across = hw::shuffle_xor(upper ? first : second, 2);
    // Of this lane's octet: the pairs of the lanes `own % 2` and two on, then those of their neighbours.
    const uint32_t lower_lane = upper ? across : mine, upper_lane = upper ? mine : across;
    const uint32_t kept = hw::permute(lower_lane, upper_lane, odd ? 0x7632 : 0x5410);
    const uint32_t traded = hw::shuffle_xor(hw::permute(lower_lane, upper_lane, odd ? 0x5410 : 0x7632), 1);
    const uint2 octet = {hw::permute(kept, traded, odd ? 0x1054 : 0x5410), hw::permute(kept, traded, odd ? 0x3276 : 0x7632)};
    if (to && e / 16 * 32 < dim - own * 8) hw::write(reinterpret_cast<uint2*>(to + own * 8 + e / 16 * 32), octet);
  }
}

template <class T>
DEVICE float2 restored(uint32_t pair, uint16_t residuals) {
  auto value = [](float kept, int8_t byte) {
    return __uint_as_float(__float_as_uint(kept) + (uint32_t(byte) << kResidualShift<T>));
  };
  const float2 rounded = hw::unpack<T>(pair);
  return {value(rounded.x, residuals), value(rounded.y, residuals >> 8)};
}

}  // namespace attnmask
