#include <algorithm>
#include <numeric>

#include "common/types.h"
#include "cuda_runtime.h"

namespace emulation {

// The tensor cores cut each term to 25 bits below the largest, and the sum to float32, both toward zero.
void multiply(const uint64_t* brought) {
  constexpr int kWarp = 32;
  const auto operands = [&](int lane) { return *reinterpret_cast<const Operands*>(brought[lane]); };
  float a[16][16], b[8][16];
  for (int lane = 0; lane < kWarp; lane++)
    for (int i = 0; i < 8; i++) {
      // A TF32 takes the place of two halves, of which one is zero.
      const auto half = [&](const uint32_t* pairs) -> float {
        if (operands(lane).tf32) return i % 2 ? 0 : pyig::bits_as<float>(pairs[i / 2] & 0xffffe000);
        return pyig::Half{uint16_t(pairs[i / 2] >> i % 2 * 16)};
      };
      a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = half(operands(lane).a);
      if (i < 4) b[lane / 4][lane % 4 * 2 + i % 2 + i / 2 * 8] = half(operands(lane).b);
    }
  for (int i = 0; i < 4 * kWarp; i++) {
    float &sum = operands(i / 4).sum[i % 4], terms[16];
    uint32_t top = pyig::bits_as<uint32_t>(sum) & 0x7f800000;
    for (int j = 0; j < 16; j++) {
      terms[j] = a[i / 16 + i / 2 % 2 * 8][j] * b[i / 4 % 4 * 2 + i % 2][j];
      top = std::max(top, pyig::bits_as<uint32_t>(terms[j]) & 0x7f800000);
    }
    if (top < 26 << 23 || top == 0x7f800000) {  // the steps would not fit float32
      sum = std::accumulate(terms, terms + 16, sum);
      continue;
    }
    const float steps = 0x1p25f / pyig::bits_as<float>(top);
    int total = int(sum * steps);
    for (const float term : terms) total += int(term * steps);
    sum = float(pyig::bits_as<double>(pyig::bits_as<uint64_t>(double(total)) >> 29 << 29)) / steps;
  }
}

}  // namespace emulation
