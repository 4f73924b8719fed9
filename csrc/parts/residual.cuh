// The eight bits of the output that rounding drops, as attnmask/core/residual.py defines them, for two elements at a time.
#pragma once
#include <cstring>

#include "hardware/instructions.cuh"

namespace attnmask {

template <class T>
constexpr int kResidualShift = std::is_same_v<T, hw::Half> ? 5 : 8;

template <class To, class From>
DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DEVICE uint16_t residuals_of(float low, float high) {
  const float2 rounded = hw::unpack<T>(hw::pack<T>(low, high));
  auto byte = [](float exact, float kept) {
    const int difference = int(same_bits<uint32_t>(exact) - same_bits<uint32_t>(kept)) >> kResidualShift<T>;
    return (difference < -128 ? -128 : difference > 127 ? 127 : difference) & 255;
  };
  return byte(low, rounded.x) | byte(high, rounded.y) << 8;
}

template <class T>
DEVICE float2 restored(uint32_t pair, uint16_t residuals) {
  auto value = [](float kept, int8_t byte) {
    return same_bits<float>(same_bits<uint32_t>(kept) + (uint32_t(byte) << kResidualShift<T>));
  };
  const float2 rounded = hw::unpack<T>(pair);
  return {value(rounded.x, residuals), value(rounded.y, residuals >> 8)};
}

}  // namespace attnmask
