// The device behind cuda_runtime.h: its limits, its shared memory, and the scheduler of its fibres.
//
// PYIG_EMULATED_ORDER is the order of blocks, warps and lanes: forward (the default), backward or shuffled.
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

#include "cuda_pipeline.h"
#include "cuda_runtime.h"

namespace {

// Few multiprocessors, so that small tests already stride over the grid and take several chunks.
constexpr int kMultiprocessors = 2, kDevices = 2, kWarp = 32, kMostThreads = 1024;
constexpr size_t kDefaultShared = 48 << 10, kMostShared = 227 << 10, kGuard = 1 << 10, kStack = 128 << 10;
constexpr int kSpoilt = 0xff;  // NaN as a float of any size

}  // namespace

uint4 block_memory[(kMostShared + kGuard) / sizeof(uint4)];

namespace emulation {
namespace {

struct Copy {
  void* to;
  const void* from;
  size_t bytes, batch;
};

// The builtin jumps save no signal mask, which makes them many times faster than swapcontext.
using Place = void* [5];

struct Fibre {
  Place place;
  std::unique_ptr<char[]> stack;
  bool started = false, finished = false;
  Meeting meeting;
  uint64_t brought;
  std::vector<Copy> copies;
  size_t batches;
};

std::mutex busy;
std::map<const void*, size_t> allowed_shared;
thread_local int current_device = 0;
Fibre fibres[kMostThreads];
Place scheduler;
const std::function<void()>* running;
uint64_t exchanged[kWarp];
cudaError_t failure;

[[gnu::noipa, gnu::no_sanitize_address]] void jump(Place to) { __builtin_longjmp(to, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] void transfer(Place from, Place to) {
  if (!__builtin_setjmp(from)) jump(to);
}

// A fibre outlives its kernel, and waits here for the next.
void serve() {
  for (Fibre& self = fibres[threadIdx.x];;) {
    (*running)();
    self.finished = true;
    transfer(self.place, scheduler);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void start(Fibre& fibre) {
  if (!fibre.stack) fibre.stack.reset(new char[kStack]);
  ASAN_UNPOISON_MEMORY_REGION(fibre.stack.get(), kStack);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibre.stack.get(), context.uc_stack.ss_size = kStack;
  makecontext(&context, serve, 0);
  fibre.started = true;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

class Order {
 public:
  explicit Order(std::string_view name) : name_(name) {}
  bool known() const { return name_ == "forward" || name_ == "backward" || name_ == "shuffled"; }

  std::vector<unsigned> operator()(unsigned n) {
    std::vector<unsigned> order(n);
    std::iota(order.begin(), order.end(), 0u);
    if (name_ == "backward") std::reverse(order.begin(), order.end());
    if (name_ == "shuffled") std::shuffle(order.begin(), order.end(), random_);
    return order;
  }

 private:
  std::string_view name_;
  std::minstd_rand random_;
};

// Runs a warp until it ends or comes to a block's barrier. True if it ended.
bool run_warp(unsigned warp, const std::vector<unsigned>& lanes) {
  Fibre* own = fibres + warp * kWarp;
  for (;;) {
    for (const unsigned lane : lanes) {
      threadIdx.x = warp * kWarp + lane;
      own[lane].started ? transfer(scheduler, own[lane].place) : start(own[lane]);
    }
    uint64_t votes = 0;
    for (int lane = 0; lane < kWarp; lane++) {
      if (own[lane].finished != own->finished || (!own->finished && own[lane].meeting != own->meeting))
        failure = "the lanes of a warp wait for different things";
      exchanged[lane] = own[lane].brought, votes |= own[lane].brought << lane;
    }
    if (own->meeting == Meeting::ballot) exchanged[0] = votes;
    if (failure || own->finished || own->meeting == Meeting::block) return own->finished;
    if (own->meeting == Meeting::product) multiply(exchanged);
  }
}

void run_block(size_t shared_bytes, Order& order) {
  auto* shared = reinterpret_cast<unsigned char*>(block_memory);
  memset(shared, kSpoilt, shared_bytes + kGuard);
  ASAN_POISON_MEMORY_REGION(shared + shared_bytes, sizeof block_memory - shared_bytes);
  for (unsigned i = 0; i < blockDim.x; i++) fibres[i].finished = false, fibres[i].copies.clear(), fibres[i].batches = 0;

  for (unsigned warps = blockDim.x / kWarp, ended = 0; !ended && !failure;) {
    for (const unsigned warp : order(warps))
      if (!failure) ended += run_warp(warp, order(kWarp));
    if (!failure && ended && ended < warps) failure = "a warp ended while others wait at a barrier";
  }

  ASAN_UNPOISON_MEMORY_REGION(shared, sizeof block_memory);
  if (std::count(shared + shared_bytes, shared + shared_bytes + kGuard, kSpoilt) != kGuard)
    failure = "a block wrote past its shared memory";
}

}  // namespace

const uint64_t* meet(Meeting meeting, unsigned lanes, uint64_t brought) {
  if (lanes != ~0u) failure = "only whole warps are emulated";
  Fibre& self = fibres[threadIdx.x];
  self.meeting = meeting, self.brought = brought;
  transfer(self.place, scheduler);
  return exchanged;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  const std::lock_guard held(busy);
  if (size_t(bytes) > kMostShared) return "the device has less shared memory";
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& body) {
  const std::lock_guard held(busy);
  const unsigned threads = config.blockDim.x, blocks = config.gridDim.x;
  if (!blocks || blocks > INT32_MAX || !threads || threads > kMostThreads || threads % kWarp) return "a bad grid";
  if (config.dynamicSmemBytes > std::max(kDefaultShared, allowed_shared[kernel])) return "too much shared memory";
  if (current_device != kDevices - 1 || !config.stream) return "a launch left the context's device or stream";
  const char* name = getenv("PYIG_EMULATED_ORDER");
  Order order(name ? name : "forward");
  if (!order.known()) return "PYIG_EMULATED_ORDER must be forward, backward or shuffled";

  gridDim = config.gridDim, blockDim = config.blockDim, running = &body, failure = cudaSuccess;
  for (const unsigned block : order(blocks)) {
    blockIdx.x = block;
    run_block(config.dynamicSmemBytes, order);
    if (!failure) continue;
    for (Fibre& fibre : fibres) fibre.started = false;  // they are stuck in the kernel
    break;
  }
  return failure;
}

}  // namespace emulation

using namespace emulation;

void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  if ((uintptr_t(to) | uintptr_t(from)) % bytes) failure = "a misaligned copy";
  memset(to, kSpoilt, bytes);
  fibres[threadIdx.x].copies.push_back({to, from, bytes, fibres[threadIdx.x].batches});
}

void __pipeline_commit() { fibres[threadIdx.x].batches++; }

void __pipeline_wait_prior(size_t batches) {
  Fibre& self = fibres[threadIdx.x];
  std::erase_if(self.copies, [&](const Copy& copy) {
    return copy.batch + batches < self.batches && memcpy(copy.to, copy.from, copy.bytes);
  });
}

cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return "no such device";
  return current_device = device, cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  return *value = name == cudaDevAttrMultiProcessorCount ? kMultiprocessors : int(kMostShared), cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (!stream) return "a memset left the context's stream";
  return memset(data, value, bytes), cudaSuccess;
}
