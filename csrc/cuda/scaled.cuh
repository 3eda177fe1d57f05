// Forward-backward for one tile of rows of any chain, where a step is a small matrix product.
#pragma once

#include "cuda/smoothing.cuh"
#include "cuda/strips.cuh"

namespace pyig {

template <class T>
struct Tile : Strips<T> {
  using Strips<T>::R, Strips<T>::kRows, Strips<T>::kRowStep, Strips<T>::first_strip, Strips<T>::strip_step;
  using Cell = typename Strips<T>::Cell;
  using Line = typename Strips<T>::Line;

  Line *alpha, *ahead;  // (states). `ahead` is the log-emission, then emission / total, then that times beta.
  Line* inverse_total;  // (L)
  Line* room;           // (warps × kStrip): for reductions, and for each warp's posteriors on their way out
  int64_t first_row;

  static int64_t lines(const Steps& steps) { return 2 * steps.states + steps.L; }  // before the room

  PYIG_DEVICE Tile(const Steps& steps, Line* memory)
      : alpha(memory),
        ahead(alpha + steps.states),
        inverse_total(ahead + steps.states),
        room(inverse_total + steps.L) {}

  // Applies f to each row of some cells.
  template <class F, class... Cells>
  static PYIG_DEVICE Cell each(F f, Cells... cells) {
    Cell out;
    PYIG_UNROLL
    for (int r = 0; r < R; r++) out.at[r] = f(cells.at[r]...);
    return out;
  }
  static PYIG_DEVICE Cell all(T value) {
    return each([=] { return value; });
  }

  template <class Op>
  PYIG_DEVICE Cell across_strips(Cell value, Op op) const {
    return across_warps(value, [=](Cell a, Cell b) { return each(op, a, b); }, *room);
  }

  // sum[i] += Σ_j in[j] · matrix[j, i]
  static PYIG_DEVICE void multiply(const Line* in, int n, const T* matrix, int width, Cell (&sum)[kStrip]) {
    constexpr int kWide = 16 / sizeof(T);
    for (int j = 0; j < n; j++, matrix += width) {
      const Cell value = in[j][lane()];
      PYIG_UNROLL
      for (int first = 0; first < kStrip; first += kWide) {
        const auto some = bits_as<Pack<T, kWide>>(__ldg(reinterpret_cast<const uint4*>(matrix + first)));
        PYIG_UNROLL
        for (int i = 0; i < kWide * R; i++) sum[first + i / R].at[i % R] += value.at[i % R] * some.at[i / R];
      }
    }
  }

  PYIG_DEVICE void forward(const Step& s, int l, double (&log_likelihood)[R]) const {
    Line *here = alpha + s.first_state, *emission = ahead + s.first_state;
    const T* transitions = static_cast<const T*>(s.forward);
    const int width = s.width;
    Cell top = all(kLowest<T>), total = all(0);
    for (int strip = first_strip(); strip < width; strip += strip_step())
      for (int k = strip; k < strip + kStrip; k++)
        top = each([](T a, T b) { return top_with(a, b); }, top, emission[k][lane()]);
    top = across_strips(top, Max{});

    for (int strip = first_strip(); strip < width; strip += strip_step()) {
      Cell sum[kStrip];
      PYIG_UNROLL
      for (int i = 0; i < kStrip; i++) sum[i] = all(l ? T(0) : transitions[strip + i]);
      if (l) multiply(here - s.from_width, s.from, transitions + strip, width, sum);
      PYIG_UNROLL
      for (int i = 0; i < kStrip; i++) {
        const Cell scaled = each([](T e, T most) { return emission_of(e, most); }, emission[strip + i][lane()], top);
        const Cell joint = each([](T e, T reached) { return joint_of(e, reached); }, scaled, sum[i]);
        emission[strip + i][lane()] = scaled, here[strip + i][lane()] = joint, total = each(Add{}, total, joint);
      }
    }
    total = across_strips(total, Add{});

    const Cell inverse = each([](T sum) { return 1 / sum; }, total);
    for (int strip = first_strip(); strip < width; strip += strip_step())
      for (int k = strip; k < strip + kStrip; k++) {
        here[k][lane()] = each(Times{}, here[k][lane()], inverse);
        emission[k][lane()] = each(Times{}, emission[k][lane()], inverse);
      }
    if (warp()) return;
    inverse_total[l][lane()] = inverse;
    PYIG_UNROLL
    for (int r = 0; r < R; r++) log_likelihood[r] += log_term(s, top.at[r], total.at[r]);
  }

  // Writes the layer's posteriors, and clears `trusted` for a row with a backward factor that is too large.
  PYIG_DEVICE void backward(const Steps& steps, int l, Cell& trusted) const {
    const Step s = steps.at[l];
    const bool last = l == steps.L - 1;
    const Cell inverse = inverse_total[l][lane()];
    Line* out = room + first_strip();
    for (int strip = first_strip(); strip < s.width; strip += strip_step()) {
      Cell beta[kStrip];
      PYIG_UNROLL
      for (int i = 0; i < kStrip; i++) beta[i] = all(last ? T(1) : kFloor<T>);
      if (!last) {
        const Step& next = steps.at[l + 1];
        multiply(ahead + next.first_state, next.K, static_cast<const T*>(next.backward) + strip, s.width, beta);
      }
      __syncwarp();
      PYIG_UNROLL
      for (int i = 0; i < kStrip; i++) {
        const int64_t k = s.first_state + strip + i;
        trusted = each([](T so_far, T b, T scale) { return is_trusted(b, scale) ? so_far : T(0); }, trusted, beta[i],
                       inverse);
        ahead[k][lane()] = each(Times{}, ahead[k][lane()], beta[i]);
        out[i][lane()] = each([](T a, T b) { return posterior_of(a, b); }, alpha[k][lane()], beta[i]);
      }
      __syncwarp();
      const int i = lane() % kStrip, rows = strip + i < s.K ? int(smaller<int64_t>(steps.N - first_row, kRows)) : 0;
      for (int row = lane() / kStrip; row < rows; row += kRowStep)
        write(s.posteriors, first_row + row, strip + i, out[i][row / R].at[row % R]);
    }
  }

  // Gives each row its weight in the pair counts. A weight of 0 also wipes out what is not finite.
  PYIG_DEVICE void weigh(int64_t states, Cell weight) const {
    for (int64_t k = warp(); k < states; k += blockDim.x / kWarp) {
      ahead[k][lane()] = each([](T value, T w) { return w != 0 ? value * w : T(0); }, ahead[k][lane()], weight);
      alpha[k][lane()] = each([](T value, T w) { return w != 0 ? value : T(0); }, alpha[k][lane()], weight);
    }
  }

  // outer[j, k] += Σ over the rows of alpha[j] · ahead[k]. A thread takes 4 × 4 pairs, spread out so that
  // neighbouring lanes have neighbouring k.
  PYIG_DEVICE void add_pairs(const Step& s, double* outer) const {
    constexpr int kSide = 4;
    const int from = s.from, K = s.K, down = s.from_width / kSide, across = s.width / kSide;
    for (int patch = threadIdx.x; patch < down * across; patch += blockDim.x) {
      const int j = patch / across, k = patch % across;
      const Line *lower = alpha + s.first_state - s.from_width + j, *upper = ahead + s.first_state + k;
      T sum[kSide * kSide] = {};
      for (int cell = 0; cell < kWarp; cell++) {
        PYIG_UNROLL
        for (int i = 0; i < kSide * kSide; i++) {
          const Cell a = lower[i / kSide * down][cell], b = upper[i % kSide * across][cell];
          PYIG_UNROLL
          for (int r = 0; r < R; r++) sum[i] += a.at[r] * b.at[r];
        }
      }
      PYIG_UNROLL
      for (int i = 0; i < kSide * kSide; i++) {
        const int64_t a = j + i / kSide * down, b = k + i % kSide * across;
        if (a < from && b < K) atomicAdd(outer + a * K + b, double(sum[i]));
      }
    }
  }
};

}  // namespace pyig
