// Counts of lower words in the fields of upper words.
#include "cuda/launch.cuh"

namespace pyig {
namespace {

// A thread takes one word.
__global__ void __launch_bounds__(kThreads) check_words(const WordMap map, int64_t B, int* fault) {
  for (int64_t i = grid_thread(); i < B * map.H * map.W; i += grid_threads())
    if (uint64_t(map.data[i]) >= uint64_t(map.words)) atomicOr(fault, 1);
}

// A thread takes one line of one upper position's field, so a field of any size spreads over the device. Words
// come in patches, so a run of one word costs one atomic. After a fault the grid writes -1 everywhere instead.
__global__ void __launch_bounds__(kThreads) count_words(int64_t B, const WordMap upper, const WordMap lower, Span down,
                                                        Span across, int64_t lines, const int* fault, int64_t* counts) {
  if (*fault) {
    for (int64_t i = grid_thread(); i < upper.words * lower.words; i += grid_threads()) counts[i] = -1;
    return;
  }
  for (int64_t i = grid_thread(); i < B * upper.H * upper.W * lines; i += grid_threads()) {
    const int64_t position = i / lines, w = position % upper.W, h = position / upper.W % upper.H;
    const int64_t y = down.begin(h, lower.H) + i % lines, end = across.end(w, lower.W);
    if (y >= down.end(h, lower.H)) continue;
    const int64_t* line = lower.data + (position / (upper.W * upper.H) * lower.H + y) * lower.W;
    auto* row = reinterpret_cast<unsigned long long*>(counts + upper.data[position] * lower.words);
    unsigned long long run = 0;
    for (int64_t x = across.begin(w, lower.W); x < end; x++) {
      run++;
      if (x + 1 == end || line[x + 1] != line[x]) atomicAdd(row + line[x], run), run = 0;
    }
  }
}

}  // namespace

bool cooccurrence(const Context& context, int64_t B, WordMap upper, WordMap lower, Span down, Span across,
                  int64_t* counts) {
  Launcher launch(context);
  int* fault = launch.zeros<int>(1);
  for (const WordMap& map : {upper, lower}) launch(check_words, launch.over(B * map.H * map.W), map, B, fault);
  const int64_t lines = std::min(down.size, lower.H), size = upper.words * lower.words;
  launch(count_words, launch.over(std::max(B * upper.H * upper.W * lines, size)), B, upper, lower, down, across, lines,
         fault, launch.clear(counts, size));
  return true;
}

}  // namespace pyig
