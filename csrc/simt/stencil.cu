// The commonest depthwise layers: square filters of 3 or 5 taps, with a stride of 1 or 2, in 16-bit channels_last.
//
// Most are so small that a wait for memory costs more than the products. So a thread asks for all the inputs of its
// tile at once, before the block stages its filters. It has two adjacent channels, which make a word.
#include "common/elements.h"
#include "common/epilogue.h"
#include "simt/thread_map.h"
#include "simt/words.h"

namespace vk::simt {
namespace {

constexpr int kPair = 2, kTileRows = 2;
constexpr int tile_columns(int stride) { return stride == 1 ? 7 : 4; }

// A tensor's pixels. An input gradient is the forward layer on images that are upside down and mirrored.
template <typename T>
struct Plane {
  T* corner;
  int64_t image_step;
  int row_step, column_step, rows, columns;

  static Plane of(void* data, const Layout& layout, bool turned) {
    const auto& [size, stride] = layout;
    const int sign = turned ? -1 : 1;
    return {static_cast<T*>(data) + (turned ? layout.offset(0, 0, size.y - 1, size.x - 1) : 0),
            stride.n,
            int(sign * stride.y),
            int(sign * stride.x),
            int(size.y),
            int(size.x)};
  }

  VK_PORTABLE T* at(Pixels pixel, int channel) const {
    return corner + (pixel.n * image_step + (pixel.y * row_step + pixel.x * column_step + channel));
  }
  VK_PORTABLE bool has(int y, int x) const { return unsigned(y) < unsigned(rows) && unsigned(x) < unsigned(columns); }
};

template <typename T>
VK_PORTABLE float half_of(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, Bfloat16>) return same_bits<float>(half ? word & 0xffff0000 : word << 16);
  return float(same_bits<Vector<T, kPair>>(word).at[half]);
}

template <typename T, int kSide, int kStride>
struct Stencil : Phases {
  static constexpr bool kBefore = true;
  static constexpr int kResidentBlocks = kSide == 3 ? 3 : 2;
  static constexpr int kTaps = kSide * kSide, kColumns = tile_columns(kStride);
  static constexpr int kPatchRows = (kTileRows - 1) * kStride + kSide, kPatchColumns = (kColumns - 1) * kStride + kSide;
  static constexpr int kPairWords = kTaps + 3 * kPair;  // of shared memory: its filters, then its epilogue's terms
  using Channel = typename Epilogue<T>::Channel;
  using Sums = float[kTileRows][kColumns][kPair];

  struct Patch {
    uint32_t words[kPatchRows][kPatchColumns];
    Pixels tile;  // its first output
    int column, channel;
    bool exists;
  };

  ThreadMap thread_map;
  Raster tiles;
  Plane<T> input, output;
  const T* weight;
  Epilogue<T> epilogue;
  int channels, padding_y, padding_x;

  VK_PORTABLE Patch fetch(int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const Pixels tile = tiles.pixel(thread_map.first_item(place));
    Patch patch;
    patch.tile = {tile.n, tile.y * kTileRows, tile.x * kColumns};
    patch.column = place.column, patch.channel = (place.column_block * thread_map.columns.value + place.column) * kPair;
    patch.exists = patch.channel < channels && thread_map.first_item(place) < tiles.count;
    const int y = patch.tile.y * kStride - padding_y, x = patch.tile.x * kStride - padding_x;
    const T* const first = input.at({tile.n, y, x}, patch.channel);
    VK_EACH(r, kPatchRows) {
      const T* const row = stepped(first, r, input.row_step);
      VK_EACH(c, kPatchColumns) {
        patch.words[r][c] = load_words<4>(row, c, input.column_step, patch.exists && input.has(y + r, x + c)).at[0];
      }
    }
    return patch;
  }

  // The filters are copied as they lie. A pair has an odd number of words, so the lanes read different banks.
  VK_PORTABLE void before(float* shared, int block, int thread) const {
    constexpr int kInFlight = kSide + 2;
    const int pairs = thread_map.columns.value, threads = thread_map.threads();
    const int first = thread_map.column_blocks.take(block) * pairs * kPair,
              own = lesser(pairs * kPair, channels - first);
    VK_ROLLED
    for (int round = 0; round * kInFlight * threads < own / kPair * kTaps || round * threads < own; ++round) {
      const int word = round * kInFlight * threads + thread, c = round * threads + thread,
                left = own / kPair * kTaps - word;
      Words<4> loaded[kInFlight];
      VK_EACH(i, kInFlight)
      loaded[i] = load_words<4>(weight + (first * kTaps + word * kPair), i, threads * kPair, i * threads < left);
      if (c < own) reinterpret_cast<Channel*>(shared + pairs * kTaps)[c] = epilogue.channel(first + c);
      VK_EACH(i, kInFlight) {
        if (i * threads < left) reinterpret_cast<uint32_t*>(shared)[word + i * threads] = loaded[i].at[0];
      }
    }
  }

  // One channel at a time, so that only its filter takes registers.
  static VK_PORTABLE void convolve(Sums& sums, const Patch& patch, const uint32_t* filters) {
    VK_EACH(half, kPair) VK_EACH(r, kPatchRows) VK_EACH(y, kTileRows) {
      const int row = r - y * kStride;
      if (row < 0 || row >= kSide) continue;
      VK_EACH(t, kSide) {
        const int tap = half * kTaps + row * kSide + t;
        const float factor = half_of<T>(filters[tap / kPair], tap % kPair);
        VK_EACH(x, kColumns) sums[y][x][half] += factor * half_of<T>(patch.words[r][x * kStride + t], half);
      }
    }
  }

  VK_PORTABLE void work(float* shared, const Patch& patch) const {
    if (!patch.exists) return;
    Sums sums = {};
    convolve(sums, patch, reinterpret_cast<const uint32_t*>(shared) + patch.column * kTaps);
    const Channel* const own =
        reinterpret_cast<const Channel*>(shared + thread_map.columns.value * kTaps) + patch.column * kPair;
    Activations::with(epilogue.activation, [&](auto function) {
      VK_EACH(y, kTileRows) VK_EACH(x, kColumns) VK_EACH(c, kPair) {
        sums[y][x][c] = value_for<T>(function, sums[y][x][c] * own[c].scale + own[c].bias, own[c].slope);
      }
    });
    T* const first = output.at(patch.tile, patch.channel);
    VK_EACH(y, kTileRows) VK_EACH(x, kColumns) {
      store_words<4>(stepped(first, y, output.row_step), x, output.column_step,
                     output.has(patch.tile.y + y, patch.tile.x + x), same_bits<Words<4>>(vector_of<T>(sums[y][x])));
    }
  }
};

template <typename T, int kSide, int kStride>
void run_as(const StencilPlan& plan, const Problem& p, const Call& call) {
  using Body = Stencil<T, kSide, kStride>;
  const Dims &in = p.input.size, &out = p.output.size;
  const bool turned = p.form == Form::kTransposed;
  const Raster tiles = Raster::of({int(out.n), ceil_div<int>(out.y, kTileRows), ceil_div<int>(out.x, Body::kColumns)});
  const Body body{{},
                  {plan.threads, ceil_div<int64_t>(out.c, plan.threads.columns * kPair), tiles.count},
                  tiles,
                  Plane<T>::of(call.input, p.input, turned),
                  Plane<T>::of(call.output, p.output, turned),
                  static_cast<const T*>(call.weight),
                  Epilogue<T>::of(p, call),
                  int(out.c),
                  int(p.padding.y + turned * (out.y - in.y)),
                  int(p.padding.x + turned * (out.x - in.x))};
  run_phases(body, body.thread_map.grid(), plan.threads.columns * Body::kPairWords, call);
}

template <typename T>
void run_in(const StencilPlan& plan, const Problem& p, const Call& call) {
  const bool strided = p.stride.x > 1;
  if (p.weight.size.x == 3) return (strided ? run_as<T, 3, 2> : run_as<T, 3, 1>)(plan, p, call);
  (strided ? run_as<T, 5, 2> : run_as<T, 5, 1>)(plan, p, call);
}

}  // namespace

void run_stencil(const StencilPlan& plan, const Problem& problem, const Call& call) {
  (problem.dtype == Dtype::kFloat16 ? run_in<Float16> : run_in<Bfloat16>)(plan, problem, call);
}

}  // namespace vk::simt
