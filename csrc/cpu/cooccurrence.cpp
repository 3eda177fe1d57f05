// Counts of lower words in the fields of upper words. Threads split the upper words, so none shares a count.
#include "cpu/parallel.h"

namespace pyig {
namespace {

bool in_range(const WordMap& map, int64_t B) {
  const auto outside = [&](int64_t word) { return uint64_t(word) >= uint64_t(map.words); };
  return std::count_if(map.data, map.data + B * map.H * map.W, outside) == 0;
}

}  // namespace

bool cooccurrence(const Context& context, int64_t B, WordMap upper, WordMap lower, Span down, Span across,
                  int64_t* counts) {
  if (!in_range(upper, B) || !in_range(lower, B)) return false;
  const int64_t area = lower.H * lower.W, field = std::min(down.size, lower.H) * std::min(across.size, lower.W);
  const double cycles = 2.0 * B * upper.H * upper.W * field / upper.words;
  return parallel(count_parts(context, upper.words, cycles), upper.words, [=](Part part) {
    std::fill(counts + part.begin * lower.words, counts + part.end * lower.words, 0);
    std::vector<int64_t> histogram;  // of one image, for the positions that see all of it
    for (int64_t b = 0; b < B; b++) {
      const int64_t *above = upper.data + b * upper.H * upper.W, *below = lower.data + b * area;
      histogram.clear();
      for (int64_t h = 0; h < upper.H; h++)
        for (int64_t w = 0; w < upper.W; w++) {
          const int64_t word = above[h * upper.W + w];
          if (word < part.begin || word >= part.end) continue;
          int64_t* row = counts + word * lower.words;
          const int64_t top = down.begin(h, lower.H), bottom = down.end(h, lower.H);
          const int64_t left = across.begin(w, lower.W), right = across.end(w, lower.W);
          if ((bottom - top) * (right - left) == area && lower.words < 8 * area) {
            if (histogram.empty()) {
              histogram.resize(lower.words);
              for (int64_t i = 0; i < area; i++) histogram[below[i]]++;
            }
            for (int64_t t = 0; t < lower.words; t++) row[t] += histogram[t];
          } else {
            for (int64_t y = top; y < bottom; y++)
              for (int64_t x = left; x < right; x++) row[below[y * lower.W + x]]++;
          }
        }
    }
    return true;
  });
}

}  // namespace pyig
