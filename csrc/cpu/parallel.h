// Work is cut into equal ranges ahead of time, so the same call on as many threads gives the same bits.
#pragma once

#include <algorithm>
#include <exception>
#include <thread>
#include <vector>

#include "common/ops.h"

namespace pyig {

struct Part {
  int index;
  int64_t begin, end;
};

// How many parts to cut n items into, when each costs about `cycles`. A part under 10 µs is not worth a thread.
inline int count_parts(const Context& context, int64_t n, double cycles) {
  return int(std::max(1.0, std::min({double(context.threads), double(n), n * cycles / 40'000})));
}

// Runs f on each part of [0, n). True if every part returned true.
template <class F>
bool parallel(int parts, int64_t n, F f) {
  if (parts == 1) return f(Part{0, 0, n});
  std::vector<char> passed(parts);
  std::vector<std::exception_ptr> errors(parts);
  const auto run = [&](int i) {
    try {
      passed[i] = f(Part{i, n * i / parts, n * (i + 1) / parts});
    } catch (...) {
      errors[i] = std::current_exception();
    }
  };
#ifdef _OPENMP
#pragma omp parallel for num_threads(parts) schedule(static, 1)
  for (int i = 0; i < parts; i++) run(i);
#else
  std::vector<std::thread> threads;
  for (int i = 1; i < parts; i++) threads.emplace_back(run, i);
  run(0);
  for (auto& thread : threads) thread.join();
#endif
  for (const auto& error : errors)
    if (error) std::rethrow_exception(error);
  return std::all_of(passed.begin(), passed.end(), [](char ok) { return ok; });
}

}  // namespace pyig
