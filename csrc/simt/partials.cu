// A block takes a few columns of partial sums, and its lanes share their rows.
#include "simt/partials.h"
#include "simt/tile.h"

namespace vk::simt {
namespace {

template <typename T>
struct SumPartials : Phases {
  static constexpr bool kAfter = true;
  static constexpr int kResidentBlocks = 4, kInFlight = 8;

  ThreadMap thread_map;
  Partials partials;
  const float* rows;

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const float* column =
        rows + lesser(place.column_block * thread_map.columns.value + place.column, partials.count - 1);
    double total = 0;
    for (int first = place.lane; first < partials.shares; first += kInFlight * thread_map.lanes) {
      float terms[kInFlight], sum = 0;
      VK_EACH(i, kInFlight) {
        const int64_t row = first + i * thread_map.lanes;
        terms[i] = row < partials.shares ? column[row * partials.count] : 0;
      }
      VK_EACH(i, kInFlight) sum += terms[i];
      total += sum;
    }
    shared[thread_map.slot(0, place.column, place.lane)] = total;
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    int index = block * thread_map.columns.value + thread;
    if (thread >= thread_map.columns.value || index >= partials.count) return;
    const Filters& filters = partials.filters;
    const int term = filters.terms.take(index);
    const int offset = filters.channel_offset(index) + filters.term_offset(term);
    static_cast<T*>(partials.target)[offset] = static_cast<T>(thread_map.total(shared, 0, thread));
  }
};

}  // namespace

void sum_partials(const Partials& partials, const Call& call) {
  with_float_dtype(partials.dtype, [&]<typename T>() {
    constexpr int kMostRowLanes = 64;
    int lanes = 1;
    while (lanes < kMostRowLanes && lanes * SumPartials<T>::kInFlight < partials.shares) lanes *= 2;
    const ThreadGroup thread_group{kGroupThreads / lanes, lanes, 1, 1};
    const ThreadMap thread_map(thread_group, ceil_div(partials.count, thread_group.columns), lanes);
    const SumPartials<T> body{{}, thread_map, partials, static_cast<const float*>(call.workspace)};
    run_phases(body, thread_map.grid(), thread_map.pitch(), call);
  });
}

}  // namespace vk::simt
