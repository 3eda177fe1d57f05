// Python's view of common/ops.h, compiled once into each back end. Pointers arrive as integers and the plain
// structs as tuples, which pyig/ops/backend.py builds from checked tensors.
#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <tuple>

#include "common/ops.h"

namespace py = pybind11;
using namespace pyig;

namespace {

// A value of type T that Python hands over: `Wire` is what pybind11 reads, and `get` rebuilds T without the GIL.
template <class T>
struct Arg {
  using Wire = T;
  static T get(Wire value) { return value; }
};

template <class T>
struct Arg<T*> {
  using Wire = uintptr_t;
  static T* get(Wire address) { return reinterpret_cast<T*>(address); }
};

template <class T>
struct Arg<std::vector<T>> {
  using Wire = std::vector<typename Arg<T>::Wire>;
  static std::vector<T> get(const Wire& items) {
    std::vector<T> out;
    for (const auto& item : items) out.push_back(Arg<T>::get(item));
    return out;
  }
};

template <class T, class... Fields>
struct Record {
  using Wire = std::tuple<typename Arg<Fields>::Wire...>;
  static T get(const Wire& wire) {
    return std::apply([](const auto&... field) { return T{Arg<Fields>::get(field)...}; }, wire);
  }
};

using Doubles = const double*;
using Size = int64_t;

// clang-format off
template <> struct Arg<Dtype> { using Wire = int; static Dtype get(int code) { return Dtype(code); } };
template <> struct Arg<Mixture> { using Wire = Mixture*; static Mixture& get(Wire mixture) { return *mixture; } };
template <> struct Arg<Matrix> : Record<Matrix, void*, Dtype, Size, Size, Size, Size> {};
template <> struct Arg<Components> : Record<Components, Doubles, Doubles, Doubles, Size, Size, bool> {};
template <> struct Arg<Stats> : Record<Stats, double*, double*, Size, Size> {};
template <> struct Arg<Update> : Record<Update, bool, double, double, Doubles, Doubles> {};
template <> struct Arg<Maximum> : Record<Maximum, double*, double*, double*, double*> {};
template <> struct Arg<Momentum> : Record<Momentum, Doubles, Doubles, double> {};
template <> struct Arg<WordMap> : Record<WordMap, const int64_t*, Size, Size, Size> {};
template <> struct Arg<Span> : Record<Span, Size, Size, Size> {};
template <> struct Arg<Chain> : Record<Chain, std::vector<Matrix>, Doubles, std::vector<Doubles>> {};
// clang-format on

// The last field is a Python function from a size in bytes to a tensor.
template <>
struct Arg<Context> {
  using Wire = std::tuple<int, int, uintptr_t, py::handle>;
  static Context get(const Wire& wire) {
    const auto [threads, device, stream, handle] = wire;
    return {threads, device, reinterpret_cast<void*>(stream), [empty = handle](int64_t bytes) {
              py::gil_scoped_acquire held;
              py::object tensor = empty(bytes);
              void* data = reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
              return std::shared_ptr<void>(data, [owner = tensor.release()](void*) {
                py::gil_scoped_acquire held;
                owner.dec_ref();
              });
            }};
  }
};

// None, or a Python function that keeps its last answer alive.
template <>
struct Arg<Ruler> {
  using Wire = std::function<Arg<Matrix>::Wire(const std::vector<int64_t>&)>;
  static Ruler get(const Wire& wire) {
    return wire ? [&wire](const std::vector<int64_t>& rows) { return Arg<Matrix>::get(wire(rows)); } : Ruler();
  }
};

template <class Result, class... Args>
void bind(py::module_& module, const char* name, Result (*op)(Args...)) {
  module.def(
      name, [op](const typename Arg<std::decay_t<Args>>::Wire&... a) { return op(Arg<std::decay_t<Args>>::get(a)...); },
      py::call_guard<py::gil_scoped_release>());
}

// The CPU back ends that this processor runs, fastest first.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace

PYBIND11_MODULE(PYIG_MODULE, module) {
  py::class_<Mixture>(module, "Mixture", py::module_local()).def(py::init([](const Arg<Components>::Wire& wire) {
    return std::make_unique<Mixture>(Arg<Components>::get(wire));
  }));
  module.def("instruction_sets", instruction_sets);
#ifdef PYIG_CUDA
  module.def("device_problem", device_problem);
#else
  bind(module, "far_apart", far_apart);
  bind(module, "suggest_prior", suggest_prior);
  bind(module, "join_clusters", join_clusters);
#endif
  bind(module, "log_prob", log_prob);
  bind(module, "log_prob_backward", log_prob_backward);
  bind(module, "assign", assign);
  bind(module, "mixture_stats", mixture_stats);
  bind(module, "weighted_stats", weighted_stats);
  bind(module, "merge_stats", merge_stats);
  bind(module, "maximize", maximize);
  bind(module, "extrapolate", extrapolate);
  bind(module, "forward_backward", forward_backward);
  bind(module, "viterbi", viterbi);
  bind(module, "cooccurrence", cooccurrence);
}
