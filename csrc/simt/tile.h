// A thread's tile of eight pixels by four channels: its way in from memory and out again, and its epilogue.
#pragma once

#include "common/elements.h"
#include "common/epilogue.h"
#include "simt/plans.h"
#include "simt/words.h"

namespace vk::simt {

constexpr int kTilePixels = 8, kStrip = 4;

struct alignas(16) Floats {
  float at[kQuad];
};

template <int kPixels = kTilePixels>
struct Tile {
  Floats pixel[kPixels];
};

// Two floats rounded to a 16-bit T, as one word.
template <typename T>
VK_PORTABLE uint32_t pair(float low, float high) {
#ifdef __CUDA_ARCH__
  return std::is_same_v<T, Bfloat16> ? same_bits<uint32_t>(__floats2bfloat162_rn(low, high))
                                     : same_bits<uint32_t>(__floats2half2_rn(low, high));
#else
  return same_bits<uint16_t>(static_cast<T>(low)) | uint32_t{same_bits<uint16_t>(static_cast<T>(high))} << 16;
#endif
}

// The element in a word, or in its upper half.
template <typename T>
VK_PORTABLE float widened(uint32_t word, bool upper) {
  if constexpr (std::is_same_v<T, Float16>) {
    return static_cast<float>(same_bits<T>(static_cast<uint16_t>(upper ? word >> 16 : word)));
  } else {
    return same_bits<float>(sizeof(T) == 4 ? word : upper ? word & 0xffff0000 : word << 16);
  }
}

// Four adjacent elements. A load leaves them as they are until they are needed, so that many loads are in flight.
template <typename T>
struct Packed {
  static constexpr int kBytes = kQuad * sizeof(T);
  Words<kBytes> words;

  static VK_PORTABLE Packed load(const T* base, int index, int step, uint32_t valid) {
    return {load_words<kBytes>(base, index, step, valid)};
  }

  static VK_PORTABLE Packed of(const Floats& values) {
    if constexpr (sizeof(T) == 2) {
      return {{{pair<T>(values.at[0], values.at[1]), pair<T>(values.at[2], values.at[3])}}};
    } else {
      return same_bits<Packed>(values);
    }
  }

  VK_PORTABLE Floats floats() const {
    Floats values;
    VK_EACH(i, kQuad) values.at[i] = widened<T>(words.at[i * sizeof(T) / sizeof(uint32_t)], i % 2);
    return values;
  }
};

// Four elements that lie apart, each in a register of its own.
template <typename T>
struct Scattered {
  Words<sizeof(T)> words[kQuad];

  static VK_PORTABLE Scattered load(const T* const (&channels)[kQuad], int index, int step, uint32_t valid) {
    Scattered loaded;
    VK_EACH(i, kQuad) loaded.words[i] = load_words<sizeof(T)>(channels[i], index, step, valid);
    return loaded;
  }

  static VK_PORTABLE Words<sizeof(T)> narrowed(float value) {
    if constexpr (sizeof(T) == 2) {
      return {pair<T>(value, 0)};
    } else {
      return {same_bits<uint32_t>(value)};
    }
  }

  VK_PORTABLE Floats floats() const {
    Floats values;
    VK_EACH(i, kQuad) values.at[i] = widened<T>(words[i].at[0], false);
    return values;
  }
};

// Where a tile lies: two strips of four pixels. What is not valid reads as zero, and is not written.
struct Spots {
  int64_t first;
  int step, second_strip, channel_step;
  uint32_t valid;  // a bit for each pixel
  int channels;    // that exist, of the four; the others read as the last

  VK_PORTABLE uint32_t has(int pixel) const { return valid & 1u << pixel; }

  // The start of a pixel's strip, in one channel.
  template <typename T>
  VK_PORTABLE T* strip(T* tensor, int pixel, int channel = 0) const {
    T* const start =
        channel == 0 ? tensor + first : stepped(tensor + first, 1, lesser(channel, channels - 1) * channel_step);
    return stepped(start, pixel / kStrip, second_strip);
  }
};

template <int kPixels, typename T>
VK_PORTABLE Tile<kPixels> load_tile(const T* tensor, const Spots& at, Access access) {
  Tile<kPixels> tile;
  if (access == Access::kChannels) {
    Packed<T> loaded[kPixels];
    VK_EACH(p, kPixels) loaded[p] = Packed<T>::load(at.strip(tensor, p), p % kStrip, at.step, at.has(p));
    VK_EACH(p, kPixels) tile.pixel[p] = loaded[p].floats();
  } else if (kPixels % kStrip == 0 && access == Access::kPixels) {
    Packed<T> loaded[kPixels];  // channel i % 4 of strip i / 4
    VK_EACH(i, kPixels) loaded[i] = Packed<T>::load(at.strip(tensor, i, i % kQuad), 0, 0, at.has(i / kQuad * kStrip));
    VK_EACH(p, kPixels / kStrip * kStrip) VK_EACH(c, kQuad) {
      tile.pixel[p].at[c] = loaded[p / kStrip * kQuad + c].floats().at[p % kStrip];
    }
  } else {
    Scattered<T> loaded[kPixels];
    VK_EACH(p, kPixels) {
      const T* channels[kQuad];
      VK_EACH(c, kQuad) channels[c] = at.strip(tensor, p, c);
      loaded[p] = Scattered<T>::load(channels, p % kStrip, at.step, at.has(p));
    }
    VK_EACH(p, kPixels) tile.pixel[p] = loaded[p].floats();
  }
  return tile;
}

template <int kPixels, typename T>
VK_PORTABLE void store_tile(T* tensor, const Spots& at, Access access, const Tile<kPixels>& tile) {
  if (access == Access::kChannels) {
    VK_EACH(p, kPixels)
    store_words(at.strip(tensor, p), p % kStrip, at.step, at.has(p), Packed<T>::of(tile.pixel[p]).words);
    return;
  }
  VK_EACH(c, kQuad) {
    if (c >= at.channels) break;
    if (kPixels % kStrip == 0 && access == Access::kPixels) {
      VK_EACH(s, kPixels / kStrip) {
        Floats strip;
        VK_EACH(p, kStrip) strip.at[p] = tile.pixel[s * kStrip + p].at[c];
        store_words(at.strip(tensor, s * kStrip, c), 0, 0, at.has(s * kStrip), Packed<T>::of(strip).words);
      }
    } else {
      VK_EACH(p, kPixels) {
        store_words(at.strip(tensor, p, c), p % kStrip, at.step, at.has(p),
                    Scattered<T>::narrowed(tile.pixel[p].at[c]));
      }
    }
  }
}

// A block keeps these in shared memory for each of its quads of channels.
struct Factors {
  Floats scale, bias, slope;
};

constexpr int kFactorFloats = sizeof(Factors) / sizeof(float);

// The epilogue of whole tiles. It asks what to do once for a tile, not for each element.
template <typename T, bool kMayWiden = true>
struct TileEpilogue : Epilogue<T> {
  VK_PORTABLE bool widens() const { return kMayWiden && sizeof(T) == 2 && this->wide; }

  template <int kPixels = kTilePixels>
  static VK_PORTABLE Tile<kPixels> load(const void* tensor, bool floats, const Spots& spots, Access access) {
    if (sizeof(T) == 2 && floats) return load_tile<kPixels>(static_cast<const float*>(tensor), spots, access);
    return load_tile<kPixels>(static_cast<const T*>(tensor), spots, access);
  }

  template <int kPixels>
  VK_PORTABLE void store(void* tensor, const Spots& spots, Access access, const Tile<kPixels>& tile) const {
    if (widens()) return store_tile(static_cast<float*>(tensor), spots, access, tile);
    store_tile(static_cast<T*>(tensor), spots, access, tile);
  }

  // The block's threads fetch the factors of `count` channels from `first` on, of which those before `end` exist.
  VK_PORTABLE void stage(Factors* factors, int first, int count, int end, int thread, int threads) const {
    for (int c = thread; c < count; c += threads) {
      const auto [scale, bias, slope] = this->channel(lesser(first + c, end - 1));
      Factors& quad = factors[c / kQuad];
      quad.scale.at[c % kQuad] = scale, quad.bias.at[c % kQuad] = bias, quad.slope.at[c % kQuad] = slope;
    }
  }

  template <int kPixels>
  VK_PORTABLE void scale(Tile<kPixels>& tile, const Factors& factors) const {
    if (!this->scales && !this->biases && this->alpha == 1) return;
    const Floats scale = factors.scale, bias = factors.bias;
    each(tile, [&](float sum, int c) { return scale.at[c] * sum + bias.at[c]; });
  }

  VK_PORTABLE void add_residual(Tile<>& tile, const Spots& spots, Access access) const {
    if (widens()) return add<kStrip>(tile, static_cast<const float*>(this->residuals), spots, access);
    const T* const residuals = static_cast<const T*>(this->residuals);
    if (access == Access::kElements) return add<kStrip>(tile, residuals, spots, Access::kElements);
    add<sizeof(T) == 2 ? kTilePixels : kStrip>(tile, residuals, spots, access);
  }

  // Loads kPixels at a time, which is what the registers have room for.
  template <int kPixels, typename Element>
  VK_PORTABLE void add(Tile<>& tile, const Element* residuals, Spots spots, Access access) const {
    VK_EACH(part, kTilePixels / kPixels) {
      const Tile<kPixels> residual = load_tile<kPixels>(residuals, spots, access);
      VK_EACH(p, kPixels)
      VK_EACH(c, kQuad) tile.pixel[part * kPixels + p].at[c] += this->beta * residual.pixel[p].at[c];
      spots.first += spots.second_strip, spots.valid >>= kStrip;
    }
  }

  VK_PORTABLE void activate(Tile<>& tile, const Factors& factors) const {
    Activations::with(this->activation, [&](auto function) {
      const Floats slope = factors.slope;
      each(tile, [&](float value, int c) { return function.value(value, slope.at[c]); });
    });
  }

  // Takes a gradient back through the activation, whose inputs were `saved`.
  VK_PORTABLE void differentiate(Tile<>& tile, const Tile<>& saved) const {
    Activations::with(this->activation, [&](auto function) {
      VK_EACH(p, kTilePixels) VK_EACH(c, kQuad) {
        tile.pixel[p].at[c] = function.backward(tile.pixel[p].at[c], saved.pixel[p].at[c], this->slope);
      }
    });
  }

  VK_PORTABLE void round(Tile<>& tile) const {
    if (!widens()) VK_EACH(p, kTilePixels) tile.pixel[p] = Packed<T>::of(tile.pixel[p]).floats();
  }

  template <int kPixels, typename Function>
  static VK_PORTABLE void each(Tile<kPixels>& tile, const Function& function) {
    VK_EACH(p, kPixels) VK_EACH(c, kQuad) tile.pixel[p].at[c] = function(tile.pixel[p].at[c], c);
  }
};

// The bits from `first` up to `end`.
VK_PORTABLE uint32_t bit_range(int first, int end) { return first < end ? (1u << end) - (1u << first) : 0; }

}  // namespace vk::simt
