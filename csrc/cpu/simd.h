// Vectors of the width that this copy of the kernels is compiled for, and the few operations that the
// compiler's vector extensions lack. No other file names an instruction set.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>
#include <type_traits>
#include <utility>

#include "common/special.h"
#include "cpu/memory.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __clang__
#define PYIG_VECTORISE _Pragma("omp simd")
#else
#define PYIG_VECTORISE _Pragma("GCC ivdep")  // with `omp simd`, GCC gives up on a loop that has a struct in it
#endif
#define PYIG_UNROLL _Pragma("GCC unroll 32")

namespace pyig {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;
template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

using Ints = Vec<int32_t>;
constexpr int kInts = kLanes<int32_t>;

constexpr int64_t ceil_div(int64_t n, int64_t step) { return (n + step - 1) / step; }
constexpr int64_t round_up(int64_t n, int64_t step) { return ceil_div(n, step) * step; }

// K components in equal panels, each a whole number of vectors and at most `most_vectors`. Gives (count, width).
constexpr std::pair<int64_t, int> panels_of(int64_t K, int most_vectors) {
  const int64_t vectors = ceil_div(K, kInts), count = ceil_div(vectors, most_vectors);
  return {count, int(ceil_div(vectors, count) * kInts)};
}

template <class T>
PYIG_INLINE Vec<T> load(const T* p) {
  Vec<T> v;
  memcpy(&v, p, sizeof v);
  return v;
}

template <class V>
PYIG_INLINE void store(Element<V>* p, V v) {
  memcpy(p, &v, sizeof v);
}

// For short rows, where a call of memmove costs more than the copy.
template <class From, class To>
PYIG_INLINE void copy_row(const From* in, int64_t n, To* out) {
  if constexpr (std::is_same_v<From, To>) {
    for (int64_t i = 0; i < n - kLanes<To>; i += kLanes<To>) store(out + i, load(in + i));
    if (n >= kLanes<To>) return store(out + n - kLanes<To>, load(in + n - kLanes<To>));
  }
  PYIG_VECTORISE for (int64_t i = 0; i < n; i++) out[i] = To(in[i]);
}

template <class T>
PYIG_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

PYIG_INLINE Ints iota() {
  return
      []<int... I>(std::integer_sequence<int, I...>) { return Ints{I...}; }(std::make_integer_sequence<int, kInts>{});
}

// GCC makes a comparison and a blend of the generic forms, if one side is a constant.
#if defined(__AVX2__) && !defined(__AVX512F__)
PYIG_INLINE Vec<float> larger(Vec<float> a, Vec<float> b) { return _mm256_max_ps(a, b); }
PYIG_INLINE Vec<float> smaller(Vec<float> a, Vec<float> b) { return _mm256_min_ps(a, b); }
#endif

PYIG_INLINE Vec<float> exponential(Vec<float> x) { return short_exponential<Vec<uint32_t>>(larger(x, splat(-80.0f))); }

PYIG_INLINE Vec<double> exponential(Vec<double> x) {
  double each[kLanes<double>];
  store(each, x);
  PYIG_VECTORISE for (int i = 0; i < kLanes<double>; i++) each[i] = exponential(each[i]);
  return load(each);
}

// Folds the lanes of v, half onto half, into one value or into a vector of so many.
template <int Left = 1, class V, class F>
PYIG_INLINE auto reduce(V v, F f) {
  constexpr int lanes = sizeof v / sizeof v[0];
  if constexpr (lanes == Left) {
    return v;
  } else if constexpr (lanes == 2) {
    return f(v[0], v[1]);
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      using Half = Vec<Element<V>, lanes / 2>;
      return reduce<Left>(f(Half{v[I]...}, Half{v[I + lanes / 2]...}), f);
    }(std::make_integer_sequence<int, lanes / 2>{});
  }
}

template <class V>
PYIG_INLINE Element<V> sum_of(V v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
template <class V>
PYIG_INLINE Element<V> min_of(V v) {
  return reduce(v, [](auto a, auto b) { return smaller(a, b); });
}
template <class V>
PYIG_INLINE Element<V> max_of(V v) {
  return reduce(v, [](auto a, auto b) { return larger(a, b); });
}

// Each 32-bit lane holds two 16-bit integers. Gives the dot product of each pair.
PYIG_INLINE Vec<uint32_t> dot_pairs(Ints a, Ints b) {
  using Out = Vec<uint32_t>;
#if defined(__AVX512F__)
  return Out(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Out(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Out(_mm_madd_epi16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Out(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return Out((a >> 16) * (b >> 16)) + Out((Ints(Out(a) << 16) >> 16) * (Ints(Out(b) << 16) >> 16));
#endif
}

// The lower 16 bits of each lane of a, under the upper 16 of b's.
PYIG_INLINE Ints halves(Ints a, Ints b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Ints(_mm256_blend_epi16(__m256i(a), __m256i(b), 0xaa));
#else
  return (a & 0xffff) | (b & ~0xffff);
#endif
}

#ifndef __AVX512F__
// One bit for each lane where a comparison holds.
template <class V>
PYIG_INLINE unsigned bits_of(V holds) {
#if defined(__AVX2__)
  return sizeof holds[0] == 4 ? _mm256_movemask_ps(__m256(holds)) : _mm256_movemask_pd(__m256d(holds));
#elif defined(__SSE2__)
  return sizeof holds[0] == 4 ? _mm_movemask_ps(__m128(holds)) : _mm_movemask_pd(__m128d(holds));
#else
  unsigned mask = 0;
  for (int i = 0; i < kLanes<Element<V>>; i++) mask |= unsigned(holds[i] != 0) << i;
  return mask;
#endif
}
#endif

// One bit for each lane where a <= b.
template <class V>
PYIG_INLINE unsigned at_most(V a, V b) {
#if defined(__AVX512F__)
  using T = Element<V>;
  if constexpr (std::is_same_v<T, float>) return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
  if constexpr (std::is_same_v<T, double>) return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
  if constexpr (std::is_same_v<T, uint32_t>) return _mm512_cmple_epu32_mask(__m512i(a), __m512i(b));
#else
  return bits_of(a <= b);
#endif
}

// One bit for each lane that is not zero.
template <class V>
PYIG_INLINE unsigned nonzero(V v) {
#if defined(__AVX512F__)
  if constexpr (sizeof v[0] == 4) return _mm512_cmp_ps_mask(v, V{}, _CMP_NEQ_UQ);
  if constexpr (sizeof v[0] == 8) return _mm512_cmp_pd_mask(v, V{}, _CMP_NEQ_UQ);
#else
  return bits_of(v != 0);
#endif
}

// Calls f with the place of each bit that is set.
template <class F>
PYIG_INLINE void each_bit(uint64_t bits, F f) {
  for (; bits; bits &= bits - 1) f(int64_t{unsigned(__builtin_ctzll(bits))});
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// The places of a mask's bits.
PYIG_INLINE __m256i places_of(unsigned mask) {
  alignas(64) static constexpr auto kPlaces = [] {
    std::array<uint64_t, 256> places{};
    for (unsigned chosen = 0; chosen < 256; chosen++)
      for (int lane = 7; lane >= 0; lane--)
        if (chosen >> lane & 1) places[chosen] = places[chosen] << 8 | lane;
    return places;
  }();
  return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kPlaces[mask]));
}
#endif

// Writes the lanes chosen by `mask` side by side, and returns how many. May write a whole vector.
PYIG_INLINE int compress(int32_t* out, Ints v, unsigned mask) {
#if defined(__AVX512F__)
  store(out, Ints(_mm512_maskz_compress_epi32(mask, __m512i(v))));
  return __builtin_popcount(mask);
#elif defined(__AVX2__)
  store(out, Ints(_mm256_permutevar8x32_epi32(__m256i(v), places_of(mask))));
  return __builtin_popcount(mask);
#else
  int n = 0;
  for (int i = 0; i < kInts; i++) out[n] = v[i], n += mask >> i & 1;
  return n;
#endif
}

// The same for the lanes first, first + 1, ...
PYIG_INLINE int compress_range(int32_t* out, int32_t first, unsigned mask) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  store(out, Ints(places_of(mask)) + first);
  return __builtin_popcount(mask);
#else
  return compress(out, iota() + first, mask);
#endif
}

// Within each Span lanes, interleaves the low (Half = 0) or the high (Half = 1) pieces of two vectors.
template <int Half, int Piece, int Span, class V, int... I>
PYIG_INLINE V zip(V a, V b, std::integer_sequence<int, I...>) {
  constexpr auto from = [](int i) {
    const int piece = i % Span / Piece;
    return piece % 2 * int(sizeof...(I)) + i / Span * Span + Half * Span / 2 + piece / 2 * Piece + i % Piece;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, from(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){from(I)...});
#endif
}

// Transposes the squares of pieces that each Span lanes of v[0], v[Piece], ... hold.
template <int Piece, int Span, class V>
PYIG_INLINE void transpose_pieces(V* v) {
  constexpr int n = Span / Piece;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<Element<V>>>{};
  if constexpr (n > 1) PYIG_UNROLL for (int round = 0; round < __builtin_ctz(n); round++) {
      V next[n];
      PYIG_UNROLL for (int i = 0; i < n / 2; i++) {
        next[2 * i] = zip<0, Piece, Span>(v[i * Piece], v[(i + n / 2) * Piece], lanes);
        next[2 * i + 1] = zip<1, Piece, Span>(v[i * Piece], v[(i + n / 2) * Piece], lanes);
      }
      PYIG_UNROLL for (int i = 0; i < n; i++) v[i * Piece] = next[i];
    }
}

// Transposes a square of kLanes<T> vectors: first within each 16 bytes, where a shuffle is one instruction.
template <class T>
PYIG_INLINE void transpose(Vec<T>* v) {
  constexpr int n = kLanes<T>, kNear = 16 / sizeof(T);
  PYIG_UNROLL for (int i = 0; i < n; i += kNear) transpose_pieces<1, kNear>(v + i);
  PYIG_UNROLL for (int i = 0; i < kNear; i++) transpose_pieces<kNear, n>(v + i);
}

// The sum of each of four vectors.
template <class V>
PYIG_INLINE std::array<Element<V>, 4> sums_of_four(const V* v) {
  if constexpr (sizeof(Element<V>) != 4) {
    return {sum_of(v[0]), sum_of(v[1]), sum_of(v[2]), sum_of(v[3])};
  } else {
    constexpr auto lanes = std::make_integer_sequence<int, kInts>{};
    const auto fold = [&](V a, V b) { return zip<0, 1, 4>(a, b, lanes) + zip<1, 1, 4>(a, b, lanes); };
    return bits_as<std::array<Element<V>, 4>>(
        reduce<4>(fold(fold(v[0], v[2]), fold(v[1], v[3])), [](auto a, auto b) { return a + b; }));
  }
}

// Calls f<min(n, Most)>(), so that a loop over that many vectors lives in registers.
template <int Most, class F>
PYIG_INLINE void with_count(int64_t n, F&& f) {
  if constexpr (Most > 1)
    if (n < Most) return with_count<Most - 1>(n, f);
  f.template operator()<Most>();
}

template <class F>
PYIG_INLINE auto with_flag(bool flag, F&& f) {
  return flag ? f(std::true_type{}) : f(std::false_type{});
}

}  // namespace pyig
