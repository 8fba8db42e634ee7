// The loader for NCHW inputs whose rows start on 16-byte boundaries.
//
// Plain loads cannot keep enough of a tile in flight, because shared memory leaves L1 little room. So TMA
// fetches raw boxes as they lie, and warps transpose them from shared memory into the input pipeline. A raw box is the
// whole box for the 4 or 8 channels of one vector. Each warp has a few raw boxes of its own, and refills them itself.
#pragma once

#include "sm90/scheduler.cuh"

namespace vk::sm90 {

constexpr int kTransposeWarps = 3;

template <Math kMath>
constexpr int kRawBoxesPerChunk = kChunkChannels<kMath> / kPerVector<Element<kMath>>;

template <Math kMath>
class Transposer {
 public:
  __device__ __forceinline__ Transposer(const TileScheduler& s, uint32_t shared, uint32_t barriers, int warp)
      : s_(s), plan_(s.a.plan), raw_boxes_(shared + plan_.raw_boxes.offset), barriers_(barriers), warp_(warp) {}

  __device__ __forceinline__ void run(Pipeline pipeline) const {
    Cursor next = start(), ahead = next;
    Places places = places_of(next.corner);
    await_previous_kernel();
    for (int slot = warp_; slot < plan_.raw_boxes.slots; slot += kTransposeWarps) fetch(ahead, slot);
    for (int slot = warp_, parity = 0; next.job < s_.jobs;) {
      // The raw box is read before the wait for a slot, and only a warp's first raw box of a chunk has to wait.
      Squares lines;
      mbarrier_wait(barrier(slot), parity);
      read(places, raw_box(slot), lines);
      if (next.vector < kTransposeWarps) pipeline.await_writable();
      write(places, lines, pipeline.data(), next.vector);
      fence_async_proxy();
      mbarrier_arrive(pipeline.full());
      __syncwarp();
      fetch(ahead, slot);
      if (advance(next)) {
        pipeline.advance();
        if (next.chunk == 0) places = places_of(next.corner);
      }
      if ((slot += kTransposeWarps) >= plan_.raw_boxes.slots) slot = warp_, parity ^= 1;
    }
  }

 private:
  static_assert(kRawBoxesPerChunk<kMath> >= kTransposeWarps, "every warp has a raw_box in every chunk");

  static constexpr int kSide = kPerVector<Element<kMath>>;  // a lane turns kSide pixels by kSide channels

  static constexpr int kRounds =
      kSide == 4 ? 4 : 3;  // squares for each lane; planner/sm90/tiled/search.py keeps within it

  // Where a lane's squares lie in a raw box, and where their pixels go in a slot: -1 for a pixel outside the box.
  struct Places {
    int from[kRounds], to[kRounds][kSide];
  };

  using Squares = uint32_t[kRounds][kSide][4];  // a lane's share of a raw box, with a vector for each channel

  struct Cursor {
    int job, chunk, vector;
    Pixels corner;
  };

  __device__ __forceinline__ uint32_t raw_box(int slot) const { return raw_boxes_ + slot * plan_.raw_boxes.slot_bytes; }
  __device__ __forceinline__ uint32_t barrier(int slot) const { return barriers_ + slot * kBarrierBytes; }
  __device__ __forceinline__ Pixels corner_of(int job) const { return s_.job(job).origin + s_.a.first_input; }
  __device__ __forceinline__ Cursor start() const { return {0, 0, warp_, corner_of(0)}; }

  // Moves to this warp's next raw box, and tells whether that belongs to another chunk.
  __device__ __forceinline__ bool advance(Cursor& at) const {
    if ((at.vector += kTransposeWarps) < kRawBoxesPerChunk<kMath>) return false;
    at.vector -= kRawBoxesPerChunk<kMath>;
    if (++at.chunk == s_.chunks) at.chunk = 0, at.corner = corner_of(++at.job);
    return true;
  }

  // A raw box starts at the aligned column at or before the box.
  __device__ __forceinline__ void fetch(Cursor& at, int slot) const {
    if (at.job >= s_.jobs) return;
    if (lane_index() == 0) {
      const int channel = (s_.first_chunk + at.chunk) * kChunkChannels<kMath> + at.vector * kSide;
      mbarrier_expect(barrier(slot), plan_.box.y * plan_.raw_box_width * kVectorBytes);
      tma_load(raw_box(slot), s_.a.input_map, barrier(slot), {at.corner.x & -kSide, at.corner.y, channel, at.corner.n});
    }
    advance(at);
  }

  __device__ __forceinline__ int across() const { return uint32_t(plan_.raw_box_width) / kSide; }
  __device__ __forceinline__ int squares() const { return across() * plan_.box.y; }

  // Neighbouring lanes take neighbouring rows, which spreads both the reads and the writes over the banks.
  __device__ __forceinline__ Places places_of(Pixels corner) const {
    Places places;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int square = round * kWarp + lane_index();
      const int y = s_.a.box.height.remainder(square), column = s_.a.box.height.quotient(square);
      places.from[round] = square < squares() ? (y * across() + column) * kVectorBytes : 0;
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        const int x = column * kSide + i - (corner.x & (kSide - 1)), row = dot({0, y, x}, plan_.row_step);
        places.to[round][i] =
            square < squares() && uint32_t(x) < plan_.box.x ? int(vector_address(row * kRowBytes, 0)) : -1;
      }
    }
    return places;
  }

  // All reads come first: a lone warp has nothing else to hide their latency behind.
  __device__ __forceinline__ void read(const Places& places, uint32_t raw_box, Squares& lines) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round * kWarp >= squares()) break;
#pragma unroll
      for (int c = 0; c < kSide; ++c) {
        const uint4 line = load_shared(raw_box + c * squares() * kVectorBytes + places.from[round]);
        memcpy(lines[round][c], &line, sizeof line);
      }
    }
  }

  __device__ __forceinline__ void write(const Places& places, const Squares& lines, uint32_t slot, int vector) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (round * kWarp >= squares()) break;
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        const int place = places.to[round][i];
        if (place >= 0) store(lines[round], i, slot + (place ^ vector * kVectorBytes));
      }
    }
  }

  // Writes one pixel's channels. TMA has already rounded those of TF32.
  static __device__ __forceinline__ void store(const uint32_t (&lines)[kSide][4], int pixel, uint32_t address) {
    uint32_t words[4], corrections[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kSide == 8) {
        words[i] = __byte_perm(lines[2 * i][pixel / 2], lines[2 * i + 1][pixel / 2], pixel % 2 ? 0x7632 : 0x5410);
      } else if constexpr (kMath == Math::kTf32) {
        words[i] = lines[i][pixel];
      } else {
        const Split value(lines[i][pixel]);
        words[i] = __float_as_uint(value.high), corrections[i] = correction(value, Role::kInput);
      }
    }
    store_shared(address, {words[0], words[1], words[2], words[3]});
    if constexpr (kMath == Math::kSplit) {
      store_shared(address ^ kRowBytes / 2, {corrections[0], corrections[1], corrections[2], corrections[3]});
    }
  }

  const TileScheduler& s_;
  const TiledPlan& plan_;
  uint32_t raw_boxes_, barriers_;
  int warp_;
};

}  // namespace vk::sm90
