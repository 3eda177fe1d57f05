// Work is cut into equal ranges ahead of time, so the same call on as many threads gives the same bits.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <numeric>
#include <thread>
#include <vector>

#include "common/ops.h"

namespace pyig {

struct Part {
  int index;
  int64_t begin, end;
};

struct Parts {
  int count;
  bool brief;  // one thread would be done within a few milliseconds

  operator int() const { return count; }
};

// How many parts to cut n items into, when each costs about `cycles`. A part under 10 µs is not worth a thread.
inline Parts count_parts(const Context& context, int64_t n, double cycles) {
  return {int(std::max(1.0, std::min({double(context.threads), double(n), n * cycles / 40'000}))), n * cycles < 1e7};
}

template <class F>
void on_threads(int n, F f) {
#ifdef _OPENMP
#pragma omp parallel for num_threads(n) schedule(static, 1)
  for (int i = 0; i < n; i++) f(i);
#else
  std::vector<std::thread> threads;
  for (int i = 1; i < n; i++) threads.emplace_back(f, i);
  f(0);
  for (auto& thread : threads) thread.join();
#endif
}

inline double seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// After a call of NumPy's BLAS its threads spin on every core, and ours wait milliseconds for their turn. Once that has
// made brief work slower than on one thread, the caller takes all parts of such work itself for a while.
inline std::atomic<double> crowded_until = 0;

// Runs f on each part of [0, n). True if every part returned true.
template <class F>
bool parallel(Parts parts, int64_t n, F f) {
  if (parts == 1) return f(Part{0, 0, n});
  std::vector<char> passed(parts);
  std::vector<double> times(parts);
  std::vector<std::exception_ptr> errors(parts);
  const auto run = [&](int i) {
    const double begin = seconds();
    try {
      passed[i] = f(Part{i, n * i / parts, n * (i + 1) / parts});
    } catch (...) {
      errors[i] = std::current_exception();
    }
    times[i] = seconds() - begin;
  };
  const double begin = seconds();
  if (parts.brief && begin < crowded_until) {
    for (int i = 0; i < parts; i++) run(i);
  } else {
    on_threads(parts, run);
    const double end = seconds(), lost = end - begin - std::reduce(times.begin(), times.end());
    if (parts.brief && lost > 1e-3) crowded_until = end + 16 * std::min(lost, 0.01);
  }
  for (const auto& error : errors)
    if (error) std::rethrow_exception(error);
  return std::all_of(passed.begin(), passed.end(), [](char ok) { return ok; });
}

}  // namespace pyig
