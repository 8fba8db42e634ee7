// The twin of csrc/sm90/ptx.cuh, as far as the ladder uses it. An address is an offset into the block's shared memory.
//
// Whatever is asynchronous happens at the last moment: a load lands when its barrier is awaited, and wgmma and a store
// read shared memory only when the thread waits for them.
#pragma once

#include <map>

#include "common/launch.cuh"

// A box of 16-bit elements. Every array lists the innermost dimension first.
struct CUtensorMap {
  uint16_t* data;
  int64_t sizes[5], strides[5], box[5];
  bool swizzled;
};

namespace simulator {

using Work = std::vector<std::function<void()>>;

inline void finish(Work& work) {
  for (const auto& each : std::exchange(work, {})) each();
}

struct Mbarrier : Barrier {
  int arrivals, bytes;
  Work loads;

  void update(int arriving, int added_bytes) {
    arrived += arriving, bytes += added_bytes;
    if (arrived == arrivals && bytes == 0) arrived = 0, ++generation;
  }
};

inline std::map<uint32_t, Mbarrier> mbarriers;
inline std::map<int, Barrier> named_barriers;
inline std::map<int, Work> products, stores;  // by thread

// The element at an address, after the 128-byte swizzle if there is one.
inline uint16_t& element(uint32_t address, bool swizzled) {
  if (swizzled) address ^= (address >> 7 & 7) << 4;
  require_shared(shared.data() + address, sizeof(uint16_t));
  return *reinterpret_cast<uint16_t*>(shared.data() + (fault ? 0 : address));
}

// Calls `action` with each element of a box in shared memory, and the same in the tensor, or null outside it.
template <typename Action>
void for_each_in_box(const CUtensorMap& map, uint32_t address, std::array<int, 5> corner, Action action) {
  if (address % (map.swizzled ? 1024 : 128) != 0) fault = "a misaligned box";
  for (int64_t index = 0; index < map.box[0] * map.box[1] * map.box[2] * map.box[3] * map.box[4]; ++index) {
    int64_t rest = index, offset = 0;
    bool inside = true;
    for (int axis = 0; axis < 5; rest /= map.box[axis++]) {
      const int64_t at = corner[axis] + rest % map.box[axis];
      inside &= at >= 0 && at < map.sizes[axis], offset += at * map.strides[axis];
    }
    action(element(address + index * sizeof(uint16_t), map.swizzled), inside ? map.data + offset : nullptr);
  }
}

}  // namespace simulator

namespace vk::sm90 {

constexpr int kWarpgroup = 128, kRowBytes = 128, kStepBytes = 32, kStepRows = 16;

inline int lane_index() { return simulator::lane(); }
inline int warp_index() { return threadIdx.x / kWarp; }
inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - simulator::shared.data();
}

inline void mbarrier_init(uint32_t barrier, int arrivals) { simulator::mbarriers[barrier] = {{}, arrivals}; }
inline void mbarrier_arrive(uint32_t barrier) { simulator::mbarriers.at(barrier).update(1, 0); }
inline void mbarrier_expect(uint32_t barrier, int bytes) { simulator::mbarriers.at(barrier).update(1, bytes); }

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  simulator::Mbarrier& own = simulator::mbarriers.at(barrier);
  simulator::finish(own.loads);
  while (own.generation % 2 == parity) {
    simulator::await_change([&] { return own.generation % 2 != parity || !own.loads.empty(); });
    simulator::finish(own.loads);
  }
}

inline void named_sync(int name, int threads) { simulator::await(simulator::named_barriers[name], threads); }
inline void fence_async_proxy() {}

struct Coordinates {
  int first, second, third, fourth, depth;
};

inline void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, Coordinates at) {
  const auto corner = std::bit_cast<std::array<int, 5>>(at);
  simulator::for_each_in_box(map, to, corner, [](uint16_t& staged, uint16_t*) { staged = 0xffff; });
  simulator::Mbarrier& own = simulator::mbarriers.at(barrier);
  own.loads.push_back([=, &own] {
    int bytes = 0;
    simulator::for_each_in_box(map, to, corner, [&](uint16_t& staged, uint16_t* stored) {
      staged = stored ? *stored : 0, bytes += sizeof staged;
    });
    own.update(0, -bytes);
  });
}

inline void tma_store(const CUtensorMap& map, uint32_t from, Coordinates at) {
  simulator::stores[threadIdx.x].push_back([=] {
    simulator::for_each_in_box(map, from, std::bit_cast<std::array<int, 5>>(at), [](uint16_t staged, uint16_t* stored) {
      if (stored) *stored = staged;
    });
  });
}

inline void commit_stores() {}
inline void await_stores_read() { simulator::finish(simulator::stores[threadIdx.x]); }

inline uint4 load_shared(uint32_t address) { return *reinterpret_cast<uint4*>(&simulator::element(address, false)); }

// Lane l holds columns 2 (l % 4) and the next of row l / 4 of each matrix, and the stored rows are those columns.
inline void store_transposed(uint32_t address, uint32_t first, uint32_t second, bool wanted) {
  const uint32_t* rows = simulator::exchange(address);
  for (int i = 0; i < 4 * wanted; ++i) {
    const uint32_t row = rows[i / 2 * 8 + lane_index() % 4 * 2 + i % 2];
    simulator::element(row + lane_index() / 4 * sizeof(uint16_t), false) = (i < 2 ? first : second) >> i % 2 * 16;
  }
}

struct Matrix {
  uint32_t address, octet_bytes;

  Matrix descriptor(uint32_t bytes) const { return {address + bytes, octet_bytes}; }

  // Two adjacent elements of a row.
  uint32_t word(int row, int k) const {
    const uint16_t* pair = &simulator::element(address + row / 8 * octet_bytes + row % 8 * kRowBytes + k * 4, true);
    return pair[0] | pair[1] << 16;
  }
};

inline void wgmma_fence() {}
inline void wgmma_commit() {}

// A warp's lanes leave the wait together.
template <int kCount>
void wgmma_await_all(float (&)[kCount]) {
  simulator::finish(simulator::products[threadIdx.x]);
  __syncwarp();
}

}  // namespace vk::sm90
