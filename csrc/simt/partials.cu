// A block takes a few columns of partial sums, and its lanes share their rows.
#include "simt/partials.h"
#include "simt/tile.h"

namespace vk::simt {
namespace {

template <typename T>
struct SumPartials : Phases {
  static constexpr bool kAfter = true;
  static constexpr int kResidentBlocks = 4, kInFlight = 8;

  Seating seating;
  Partials partials;
  const float* rows;

  VK_PORTABLE void work(float* shared, int block, int thread) const {
    const Seat seat = seating.seat(block, thread);
    const float* column = rows + lesser(seat.slab * seating.columns.value + seat.column, partials.count - 1);
    double total = 0;
    for (int first = seat.lane; first < partials.shares; first += kInFlight * seating.lanes) {
      float terms[kInFlight], sum = 0;
      VK_EACH(i, kInFlight) {
        const int64_t row = first + i * seating.lanes;
        terms[i] = row < partials.shares ? column[row * partials.count] : 0;
      }
      VK_EACH(i, kInFlight) sum += terms[i];
      total += sum;
    }
    shared[seating.slot(0, seat.column, seat.lane)] = total;
  }

  VK_PORTABLE void after(float* shared, int block, int thread) const {
    int index = block * seating.columns.value + thread;
    if (thread >= seating.columns.value || index >= partials.count) return;
    const Filters& filters = partials.filters;
    const int term = filters.terms.take(index);
    const int offset = filters.channel_offset(index) + filters.term_offset(term);
    static_cast<T*>(partials.target)[offset] = static_cast<T>(seating.total(shared, 0, thread));
  }
};

}  // namespace

void sum_partials(const Partials& partials, bool overlap, const Call& call) {
  with_float_dtype(partials.dtype, [&]<typename T>() {
    constexpr int kMostRowLanes = 64;
    int lanes = 1;
    while (lanes < kMostRowLanes && lanes * SumPartials<T>::kInFlight < partials.shares) lanes *= 2;
    const Crew crew{kCrewThreads / lanes, lanes, 1, 1, overlap};
    const Seating seating(crew, ceil_div(partials.count, crew.columns), lanes);
    const SumPartials<T> body{{}, seating, partials, static_cast<const float*>(call.workspace)};
    run_crews(body, seating.grid(), seating.pitch(), overlap, call);
  });
}

}  // namespace vk::simt
