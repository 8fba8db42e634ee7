// Empties a stage through every epilogue: residual, any activation, a second output, and the masks of ReLU and
// pooling, which it writes in a forward pass and applies to an input gradient.
//
// A thread takes one vector of channels at four unpooled pixels. Where the layer pools or un-pools, those are the
// corners of one window. Each step is a loop over all four behind one uniform branch.
#pragma once

#include "sm90/stage.cuh"

namespace vk::sm90 {

template <typename T, typename List>
class GeneralStore {
 public:
  __device__ __forceinline__ GeneralStore(const TileScheduler& s, const Job& part, uint32_t buffer)
      : staged_(s, part, buffer),
        plan_(s.a.plan),
        out_(s.a.output),
        to_(out_.general),
        rank_(s.rank),
        first_channel_(part.channel) {}

  // Neighbouring threads take neighbouring channels if those are adjacent in the output, and otherwise pixels.
  __device__ __forceinline__ void run() const {
    const int thread = group_thread();
    const bool by_channel = to_.output.vectors;
    const int pixels = by_channel ? kWarpgroup / kVectors : kWarp, step = pixels * plan_.ranks;
    const int start = rank_ * pixels + (by_channel ? thread / kVectors : group_lane());
#pragma unroll 1
    for (int vector = by_channel ? thread % kVectors : thread / kWarp; vector < kVectors;
         vector += by_channel ? kVectors : kGroupWarps) {
      if (first_channel_ + vector * kWidth >= out_.channels) break;
#pragma unroll 1
      for (int first = start; first < out_.part.count; first += windows() ? step : kCorners * step) {
        store_batch(locate(first, step, vector));
      }
    }
  }

  // Brings the residual and the mask into L2 while the job multiplies. An un-pooled residual would not stay there.
  __device__ __forceinline__ void prefetch() const {
    if (to_.residual.data == nullptr && !masked()) return;
#pragma unroll 1
    for (int first = group_thread(); first < out_.part.count; first += kWarpgroup * (windows() ? 1 : kCorners)) {
      const Batch batch = locate(first, kWarpgroup, 0);
#pragma unroll
      for (int i = 0; i < kCorners; ++i) {
        if (!batch.real[i] || batch.channels <= 0) continue;
        if (masked()) prefetch_line(mask_of(batch, i));
        if (to_.residual.data == nullptr || !to_.residual.vectors || out_.epilogue.wide || unpools()) continue;
        const T* line = address<T>(to_.residual, batch.at[i], batch.channel);
        prefetch_line(line);
        if (sizeof(T) == 4 && batch.channels > kGroupChannels / 2) prefetch_line(line + kGroupChannels / 2);
      }
    }
  }

 private:
  static constexpr int kWidth = kPerVector<T>, kVectors = kGroupChannels / kWidth, kCorners = kStoreBatch;
  static constexpr int kMaskBytes = kWidth / kQuad;
  using Row = float[kWidth];
  using Rows = Row[kCorners];
  using Bits = uint32_t[kCorners];  // of masks, as they lie in memory

  struct Batch {
    Voxel window, at[kCorners];
    int column[kCorners];
    bool real[kCorners];
    int vector, channel, channels;  // `channels` are left in the output from `channel` on
  };

  __device__ __forceinline__ bool unpools() const { return to_.masking == Mask::kUnpool; }
  __device__ __forceinline__ bool masked() const { return to_.masking == Mask::kApply || unpools(); }
  __device__ __forceinline__ bool windows() const { return out_.pool || unpools(); }
  __device__ __forceinline__ bool floats() const { return sizeof(T) == 4 || out_.epilogue.wide; }

  static __device__ constexpr uint32_t passes_bit(int c) { return 1u << (c / kQuad * 8 + c % kQuad); }
  static __device__ constexpr uint32_t winner_bit(int c) { return passes_bit(c) << kQuad; }

  __device__ __forceinline__ Batch locate(int first, int step, int vector) const {
    Batch batch{.vector = vector, .channel = first_channel_ + vector * kWidth};
    batch.channels = out_.channels - batch.channel;
    Place places[kCorners];
    if (windows()) {
      Place window[1];
      staged_.locate(first, 0, window);
      const auto [at, column, in_part] = window[0];
      batch.window = at;
#pragma unroll
      for (int i = 0; i < kCorners; ++i) {
        const Voxel corner{at.n, at.z, 2 * at.y + i / 2, 2 * at.x + i % 2};
        places[i] = {corner, column + (out_.pool ? staged_.corner_shift(i) : 0), in_part};
      }
    } else {
      staged_.locate(first, step, places);
    }
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      batch.at[i] = places[i].at, batch.column[i] = places[i].column;
      batch.real[i] = places[i].in_part && within(places[i].at, to_.computed);
    }
    return batch;
  }

  template <typename Action>
  static __device__ __forceinline__ void each(Rows& rows, Action action) {
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
#pragma unroll
      for (int c = 0; c < kWidth; ++c) action(rows[i][c], i, c);
    }
  }

  __device__ __forceinline__ void store_batch(const Batch& batch) const {
    Rows rows;
    Bits masks = {};
    if (masked()) load_masks(batch, masks);
    read_stage(batch, rows);
    if (unpools()) each(rows, [&](float& v, int i, int c) { v = masks[i] & winner_bit(c) ? v : 0; });
    if (to_.residual.data != nullptr) add_residual(batch, rows);
    if (masked()) each(rows, [&](float& v, int i, int c) { v = masks[i] & passes_bit(c) ? v : 0; });
    if (to_.keep == Keep::kBefore) store_rows(to_.kept, batch, rows);
    activate(batch, rows);
    if (to_.masking == Mask::kWrite)
      each(rows, [&](float& v, int i, int c) { masks[i] |= v <= 0 ? 0 : passes_bit(c); });
    if (to_.keep == Keep::kAfter) store_rows(to_.kept, batch, rows);
    out_.pool ? pool(batch, rows, masks) : store_rows(to_.output, batch, rows);
    if (to_.masking == Mask::kWrite) store_masks(batch, masks);
  }

  __device__ __forceinline__ void read_stage(const Batch& batch, Rows& rows) const {
    if (sizeof(T) == 2 && !plan_.float_stage) return read_stage_as<T>(batch, rows);
    read_stage_as<float>(batch, rows);
  }

  template <typename S>
  __device__ __forceinline__ void read_stage_as(const Batch& batch, Rows& rows) const {
    constexpr int kParts = kWidth / kPerVector<S>;
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      int offsets[kCorners];
      uint4 values[kCorners];
#pragma unroll
      for (int i = 0; i < kCorners; ++i) {
        offsets[i] = staged_.offset<S>(batch.real[i], batch.column[i], batch.vector * kParts + part);
      }
      staged_.read<S>(offsets, values);
#pragma unroll
      for (int i = 0; i < kCorners; ++i) unpack_vector<S>(values[i], rows[i] + part * kPerVector<S>);
    }
  }

  __device__ __forceinline__ void add_residual(const Batch& batch, Rows& rows) const {
    floats() ? add_residual_of<float>(batch, rows) : add_residual_of<T>(batch, rows);
  }

  // All loads start before the first is used.
  template <typename E>
  __device__ __forceinline__ void add_residual_of(const Batch& batch, Rows& rows) const {
    constexpr int kParts = kWidth / kPerVector<E>;
    Rows others;
    if (to_.residual.vectors) {
#pragma unroll
      for (int j = 0; j < kCorners * kParts; ++j) {
        const int i = j / kParts, c = j % kParts * kPerVector<E>;
        const uint4* from = reinterpret_cast<uint4*>(address<E>(to_.residual, batch.at[i], batch.channel) + c);
        unpack_vector<E>(batch.real[i] && c < batch.channels ? *from : uint4{}, others[i] + c);
      }
    } else {
      each(others, [&](float& v, int i, int c) {
        v = batch.real[i] && c < batch.channels ? float(*address<E>(to_.residual, batch.at[i], batch.channel + c)) : 0;
      });
    }
    each(rows, [&](float& v, int i, int c) { v = fmaf(out_.epilogue.beta, others[i][c], v); });
  }

  // Ends with the values as they will be stored, where a mask depends on them.
  __device__ __forceinline__ void activate(const Batch& batch, Rows& rows) const {
    activate_late<T, List>(out_, rows, [&](int) { return batch.channel; });
    if (to_.masking == Mask::kWrite && plan_.float_stage && !floats()) {
      each(rows, [](float& v, int, int) { v = float(T(v)); });
    }
  }

  __device__ __forceinline__ void pool(const Batch& batch, const Rows& rows, Bits& masks) const {
    if (!batch.real[kCorners - 1]) return;  // the last row or column of an odd size
    Row best;
    uint32_t beat[kCorners] = {};  // the channels in which a corner beat those before it
#pragma unroll
    for (int c = 0; c < kWidth; ++c) {
      best[c] = rows[0][c], beat[0] |= winner_bit(c);
#pragma unroll
      for (int i = 1; i < kCorners; ++i) {
        if (rows[i][c] > best[c] || rows[i][c] != rows[i][c]) best[c] = rows[i][c], beat[i] |= winner_bit(c);
      }
    }
    uint32_t taken = 0;
#pragma unroll
    for (int i = kCorners - 1; i >= 0; taken |= beat[i--]) masks[i] |= beat[i] & ~taken;
    floats() ? store<float>(to_.output, batch, batch.window, best) : store<T>(to_.output, batch, batch.window, best);
  }

  template <typename E>
  static __device__ __forceinline__ E* address(const Target<uint32_t>& tensor, Voxel at, int channel) {
    return static_cast<E*>(tensor.data) + (tensor.offset(at) + channel * tensor.stride_c);
  }

  __device__ __forceinline__ void store_rows(const Target<uint32_t>& tensor, const Batch& batch,
                                             const Rows& rows) const {
    floats() ? store_rows_as<float>(tensor, batch, rows) : store_rows_as<T>(tensor, batch, rows);
  }

  template <typename E>
  static __device__ __forceinline__ void store_rows_as(const Target<uint32_t>& tensor, const Batch& batch,
                                                       const Rows& rows) {
#pragma unroll
    for (int i = 0; i < kCorners; ++i) {
      if (batch.real[i]) store<E>(tensor, batch, batch.at[i], rows[i]);
    }
  }

  template <typename E>
  static __device__ __forceinline__ void store(const Target<uint32_t>& tensor, const Batch& batch, Voxel at,
                                               const Row& row) {
    E* to = address<E>(tensor, at, batch.channel);
    if (tensor.vectors) {
#pragma unroll
      for (int c = 0; c < kWidth; c += kPerVector<E>) {
        if (c < batch.channels) *reinterpret_cast<uint4*>(to + c) = pack_vector<E>(row + c);
      }
    } else {
#pragma unroll
      for (int c = 0; c < kWidth; ++c, to += tensor.stride_c) {
        if (c < batch.channels) *to = E(row[c]);
      }
    }
  }

  __device__ __forceinline__ uint8_t* mask_of(const Batch& batch, int i) const {
    return address<uint8_t>(to_.mask, batch.at[i], uint32_t(batch.channel) / kQuad);
  }

  __device__ __forceinline__ void load_masks(const Batch& batch, Bits& masks) const {
#pragma unroll
    for (int j = 0; j < kCorners * kMaskBytes; ++j) {
      const int i = j / kMaskBytes, byte = j % kMaskBytes;
      masks[i] |= (batch.real[i] && byte * kQuad < batch.channels ? mask_of(batch, i)[byte] : 0) << 8 * byte;
    }
  }

  __device__ __forceinline__ void store_masks(const Batch& batch, const Bits& masks) const {
#pragma unroll
    for (int j = 0; j < kCorners * kMaskBytes; ++j) {
      const int i = j / kMaskBytes, byte = j % kMaskBytes, left = batch.channels - byte * kQuad;
      const uint32_t real_channels = 0x11 * ((1 << min(max(left, 0), kQuad)) - 1);
      if (batch.real[i] && left > 0) mask_of(batch, i)[byte] = masks[i] >> 8 * byte & real_channels;
    }
  }

  const Staged staged_;
  const TiledPlan& plan_;
  const Destination& out_;
  const GeneralTargets& to_;
  int rank_, first_channel_;
};

}  // namespace vk::sm90
