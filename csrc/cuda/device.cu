#include "cuda/launch.cuh"

namespace pyig {
namespace {

__global__ void probe() {}

}  // namespace

std::string device_problem(int device) {
  try {
    const Context context{0, device, nullptr, {}};
    const Launcher current(context);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace pyig
