// The commonest depthwise layers: square filters of 3 or 5 taps, with a stride of 1 or 2, in 16-bit channels_last
// or in NCHW.
//
// Most are so small that a wait for memory costs more than the products. So a thread asks for all the inputs of its
// tile at once, before the block stages its filters. In channels_last it has two adjacent channels, which make a word.
// In NCHW it has one column of one channel, so that a warp's lanes read along the rows.
#include "common/elements.h"
#include "common/epilogue.h"
#include "simt/thread_map.h"
#include "simt/tile.h"

namespace vk::simt {
namespace {

constexpr int kPair = 2, kTileRows = 2;
constexpr int tile_columns(int stride) { return stride == 1 ? 7 : 4; }

// A tensor's pixels. An input gradient is the forward layer on images that are upside down and mirrored.
template <typename T>
struct Plane {
  T* corner;
  int64_t image_step;
  int channel_step, row_step, column_step, rows, columns;

  static Plane of(void* data, const Layout& layout, bool turned) {
    const auto& [size, stride] = layout;
    const int sign = turned ? -1 : 1;
    return {static_cast<T*>(data) + (turned ? layout.offset(0, 0, size.y - 1, size.x - 1) : 0),
            stride.n,
            int(stride.c),
            int(sign * stride.y),
            int(sign * stride.x),
            int(size.y),
            int(size.x)};
  }

  VK_PORTABLE T* at(Pixels pixel, int channel) const {
    return corner + (pixel.n * image_step + (pixel.y * row_step + pixel.x * column_step + channel * channel_step));
  }
  VK_PORTABLE bool has(int y, int x) const { return unsigned(y) < unsigned(rows) && unsigned(x) < unsigned(columns); }
};

template <typename T>
struct Operands {
  Plane<T> input, output;
  const T* weight;
  Epilogue<T> epilogue;
  int padding_y, padding_x;

  static Operands of(const Problem& p, const Call& call) {
    const Dims &in = p.input.size, &out = p.output.size;
    const bool turned = p.form == Form::kTransposed;
    return {Plane<T>::of(call.input, p.input, turned),  Plane<T>::of(call.output, p.output, turned),
            static_cast<const T*>(call.weight),         Epilogue<T>::of(p, call),
            int(p.padding.y + turned * (out.y - in.y)), int(p.padding.x + turned * (out.x - in.x))};
  }
};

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
  Operands<T> a;
  int channels;

  static void run(const StencilPlan& plan, const Problem& p, const Call& call) {
    const Dims& out = p.output.size;
    const Raster tiles = Raster::of({int(out.n), ceil_div<int>(out.y, kTileRows), ceil_div<int>(out.x, kColumns)});
    const ThreadMap map(plan.threads, ceil_div<int64_t>(out.c, plan.threads.columns * kPair), tiles.count);
    run_phases(Stencil{{}, map, tiles, Operands<T>::of(p, call), int(out.c)}, map.grid(),
               plan.threads.columns * kPairWords, call);
  }

  VK_PORTABLE Patch fetch(int block, int thread) const {
    const ThreadPlace place = thread_map.place_of(block, thread);
    const Pixels tile = tiles.pixel(thread_map.first_item(place));
    Patch patch;
    patch.tile = {tile.n, tile.y * kTileRows, tile.x * kColumns};
    patch.column = place.column, patch.channel = (place.column_block * thread_map.columns.value + place.column) * kPair;
    patch.exists = patch.channel < channels && thread_map.first_item(place) < tiles.count;
    const int y = patch.tile.y * kStride - a.padding_y, x = patch.tile.x * kStride - a.padding_x;
    const T* const first = a.input.at({tile.n, y, x}, patch.channel);
    VK_EACH(r, kPatchRows) {
      const T* const row = stepped(first, r, a.input.row_step);
      VK_EACH(c, kPatchColumns) {
        patch.words[r][c] = load_words<4>(row, c, a.input.column_step, patch.exists && a.input.has(y + r, x + c)).at[0];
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
      loaded[i] = load_words<4>(a.weight + (first * kTaps + word * kPair), i, threads * kPair, i * threads < left);
      if (c < own) reinterpret_cast<Channel*>(shared + pairs * kTaps)[c] = a.epilogue.channel(first + c);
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
        const float factor = widened<T>(filters[tap / kPair], tap % kPair);
        VK_EACH(x, kColumns) sums[y][x][half] += factor * widened<T>(patch.words[r][x * kStride + t], half);
      }
    }
  }

  VK_PORTABLE void work(float* shared, const Patch& patch) const {
    if (!patch.exists) return;
    Sums sums = {};
    convolve(sums, patch, reinterpret_cast<const uint32_t*>(shared) + patch.column * kTaps);
    const Channel* const own =
        reinterpret_cast<const Channel*>(shared + thread_map.columns.value * kTaps) + patch.column * kPair;
    Activations::with(a.epilogue.activation, [&](auto function) {
      VK_EACH(y, kTileRows) VK_EACH(x, kColumns) VK_EACH(c, kPair) {
        sums[y][x][c] = value_for<T>(function, sums[y][x][c] * own[c].scale + own[c].bias, own[c].slope);
      }
    });
    T* const first = a.output.at(patch.tile, patch.channel);
    VK_EACH(y, kTileRows) VK_EACH(x, kColumns) {
      store_words<4>(stepped(first, y, a.output.row_step), x, a.output.column_step,
                     a.output.has(patch.tile.y + y, patch.tile.x + x), same_bits<Words<4>>(vector_of<T>(sums[y][x])));
    }
  }
};

// Before Ampere, a strided 3x3 filter needs more registers than three resident blocks would leave it.
#if __CUDA_ARCH__ >= 800
constexpr int kStridedPlanarBlocks = 3;
#else
constexpr int kStridedPlanarBlocks = 2;
#endif

template <typename T, int kSide, int kStride>
struct PlanarStencil : Phases {
  static constexpr int kResidentBlocks = kSide == 5 ? 2 : kStride == 1 ? 3 : kStridedPlanarBlocks;
  static constexpr int kTaps = kSide * kSide, kRows = kSide == 5 && kStride == 2 ? 4 : 7;
  static constexpr int kPatchRows = (kRows - 1) * kStride + kSide;

  struct Patch {
    uint32_t words[kPatchRows][kSide], filter[kTaps];
    Pixels tile;  // its first output
    int channel;
    bool exists;
  };

  Operands<T> a;
  Divisor columns, row_tiles, channels;
  int threads, items;

  static void run(const StencilPlan& plan, const Problem& p, const Call& call) {
    const Dims& out = p.output.size;
    const int row_tiles = ceil_div<int>(out.y, kRows), items = out.n * out.c * row_tiles * out.x,
              threads = plan.threads.lanes;
    const PlanarStencil body{{}, Operands<T>::of(p, call), out.x, row_tiles, out.c, threads, items};
    run_phases(body, {ceil_div(items, threads), threads}, 0, call);
  }

  VK_PORTABLE Patch fetch(int block, int thread) const {
    int item = block * threads + thread;
    Patch patch;
    patch.exists = item < items;
    patch.tile.x = columns.take(item), patch.tile.y = row_tiles.take(item) * kRows;
    patch.channel = channels.take(item), patch.tile.n = item;
    const int y = patch.tile.y * kStride - a.padding_y, x = patch.tile.x * kStride - a.padding_x;
    const T* const first = a.input.at({item, y, x}, patch.channel);
    VK_EACH(r, kPatchRows) VK_EACH(c, kSide) {
      const bool real = patch.exists && a.input.has(y + r, x + c);
      patch.words[r][c] =
          load_words<sizeof(T)>(stepped(first, r, a.input.row_step), c, a.input.column_step, real).at[0];
    }
    VK_EACH(tap, kTaps)
    patch.filter[tap] = load_words<sizeof(T)>(a.weight + patch.channel * kTaps + tap, 0, 0, true).at[0];
    return patch;
  }

  VK_PORTABLE void work(float*, const Patch& patch) const {
    const auto own = a.epilogue.channel(patch.channel);
    float sums[kRows] = {};
    VK_EACH(tap, kTaps) VK_EACH(y, kRows) {
      sums[y] +=
          widened<T>(patch.filter[tap], false) * widened<T>(patch.words[y * kStride + tap / kSide][tap % kSide], false);
    }
    Activations::with(a.epilogue.activation, [&](auto function) {
      VK_EACH(y, kRows) sums[y] = value_for<T>(function, sums[y] * own.scale + own.bias, own.slope);
    });
    T* const first = a.output.at(patch.tile, patch.channel);
    VK_EACH(y, kRows) {
      const Words<sizeof(T)> result{same_bits<std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>(T(sums[y]))};
      store_words(first, y, a.output.row_step, patch.exists && patch.tile.y + y < a.output.rows, result);
    }
  }
};

template <template <typename, int, int> class Body, typename T>
void run_as(const StencilPlan& plan, const Problem& p, const Call& call) {
  const bool strided = p.stride.x > 1;
  if (p.weight.size.x == 3) return (strided ? Body<T, 3, 2>::run : Body<T, 3, 1>::run)(plan, p, call);
  (strided ? Body<T, 5, 2>::run : Body<T, 5, 1>::run)(plan, p, call);
}

}  // namespace

void run_stencil(const StencilPlan& plan, const Problem& problem, const Call& call) {
  if (plan.planar)
    return with_float_dtype(problem.dtype, [&]<typename T>() { run_as<PlanarStencil, T>(plan, problem, call); });
  (problem.dtype == Dtype::kFloat16 ? run_as<Stencil, Float16> : run_as<Stencil, Bfloat16>)(plan, problem, call);
}

}  // namespace vk::simt
