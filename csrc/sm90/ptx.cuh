// Named wrappers for the PTX that the Hopper kernels use. Shared memory is addressed by 32-bit offsets.
#pragma once

#include <cuda.h>

#include "common/launch.cuh"

namespace vk::sm90 {

constexpr int kWarpgroup = 128, kGroupWarps = kWarpgroup / kWarp;
constexpr int kRowBytes = 128;  // a swizzled row of shared memory, which permutes its vectors

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }

// Broadcast, so that the compiler knows it to be the same across the warp.
__device__ __forceinline__ int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarp, 0); }

// True in one lane of a whole warp. The compiler then knows that only one runs, and puts no loop around TMA's
// instructions.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Barriers

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The same address in the shared memory of any block of the cluster.
__device__ __forceinline__ uint32_t address_at_rank(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// At such an address.
__device__ __forceinline__ void mbarrier_arrive_in_cluster(uint32_t barrier, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier),
               "r"(int{wanted})
               : "memory");
}

// When this thread's copies so far have landed.
__device__ __forceinline__ void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Makes new barriers visible to the cluster at its next meeting.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#ifdef VK_DEBUG
  constexpr long long kPatience = 4'000'000'000;  // cycles: about two seconds
  const long long start = clock64();
  for (uint32_t done = 0; !done;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    asm volatile("{.reg .pred p; setp.gt.s64 p, %0, %1; @p trap;}" ::"l"(clock64() - start), "n"(kPatience));
  }
#else
  asm volatile("{.reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra WAIT;}"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
#endif
}

__device__ __forceinline__ bool mbarrier_test(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

__device__ __forceinline__ void named_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Waits for every thread of the cluster that has not exited. It orders no memory, so it waits for no store.
__device__ __forceinline__ void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same, and publishes this thread's writes to its own block's shared memory.
__device__ __forceinline__ void cluster_sync() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cluster_meet();
}

// Makes ordinary writes to shared memory visible to wgmma and TMA.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Moving data

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// From a tensor map's innermost dimension out. The last is the depth.
struct Coordinates {
  int first, second, third, fourth, depth;
};

// What lies outside the tensor arrives as zeros.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, Coordinates at) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6, %7}], "
      "[%2];"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(at.first), "r"(at.second), "r"(at.third), "r"(at.fourth), "r"(at.depth)
      : "memory");
}

// The same, with a policy for L2.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, Coordinates at,
                                         uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%3, %4, %5, %6, %7}], [%2], %8;"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(at.first), "r"(at.second), "r"(at.third), "r"(at.fourth), "r"(at.depth),
        "l"(policy)
      : "memory");
}

// A box of a matrix, for each block of the cluster that has a bit in `ranks`. 0 stands for this block alone.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, uint32_t barrier, int column, int row,
                                         uint16_t ranks) {
#define VK_LOAD_MATRIX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
  asm volatile(
      "{.reg .pred p; setp.ne.b16 p, %5, 0;"
      "@p " VK_LOAD_MATRIX
      ".multicast::cluster [%0], [%1, {%3, %4}], [%2], %5;"
      "@!p " VK_LOAD_MATRIX " [%0], [%1, {%3, %4}], [%2];}"
      :
      : "r"(to), "l"(&map), "r"(barrier), "r"(column), "r"(row), "h"(ranks)
      : "memory");
#undef VK_LOAD_MATRIX
}

// Brings a box of a matrix as far as L2.
__device__ __forceinline__ void tma_prefetch(const CUtensorMap& map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(column), "r"(row));
}

// What lies outside the tensor is not stored.
__device__ __forceinline__ void tma_store(const CUtensorMap& map, uint32_t from, Coordinates at) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
               :
               : "l"(&map), "r"(from), "r"(at.first), "r"(at.second), "r"(at.third), "r"(at.fourth), "r"(at.depth)
               : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, uint32_t from, int column, int row) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];"
               :
               : "l"(&map), "r"(from), "r"(column), "r"(row)
               : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until TMA has read all that this thread asked it to store.
__device__ __forceinline__ void await_stores_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Weights of more bytes than this would only push the other layers' weights and code out of L2.
constexpr int64_t kMostKeptBytes = 16 << 20;

// What L2 does with the lines that a load brings.
__device__ __forceinline__ uint64_t l2_policy(bool keep) {
  uint64_t kept, dropped;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(kept));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(dropped));
  return keep ? kept : dropped;
}

// For data that is read once, and should not push the rest out of L1.
__device__ __forceinline__ uint4 load_once(const uint4* address, uint64_t policy) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(address), "l"(policy));
  return v;
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ __forceinline__ uint2 load_shared_pair(uint32_t address) {
  uint2 v;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

// Reads the same address in the shared memory of another block of the cluster.
__device__ __forceinline__ uint4 load_from_rank(uint32_t address, int rank) {
  uint4 v;
  asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %4, %5; ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [a];}"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address), "r"(rank)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, uint2 v) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(v.x), "r"(v.y) : "memory");
}

// The reverse of sm80::load_matrices.
__device__ __forceinline__ void store_matrices(uint32_t row, uint4 v) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

// These two are predicated, so that a row of them stays one piece of straight code.
__device__ __forceinline__ void store_shared(uint32_t address, uint32_t word, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b32 [%0], %1;}" ::"r"(address), "r"(word),
               "r"(int{wanted})
               : "memory");
}

// Stores two 8x8 matrices of 16-bit values, transposed. Lanes 0 to 15 each give the address of one row.
__device__ __forceinline__ void store_transposed(uint32_t address, uint32_t first, uint32_t second, bool wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0; @p stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};}" ::"r"(
          address),
      "r"(first), "r"(second), "r"(int{wanted})
      : "memory");
}

// The reverse.
__device__ __forceinline__ uint2 load_transposed(uint32_t address) {
  uint2 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "r"(address)
               : "memory");
  return v;
}

// ---- wgmma

constexpr int kStepBytes = 32, kStepRows = 16;  // the depth of one wgmma along a row, and across 16-bit rows
constexpr int kRowSteps = kRowBytes / kStepBytes;

// Describes swizzled rows whose groups of eight lie `octet_bytes` apart. The swizzle follows the
// absolute address, so `address` may start at any row. PTX does not promise that; the GPU tests check it.
struct Matrix {
  static constexpr uint32_t kAddressMask = 0x3ffff;  // `address` must not have the bits above, which name the block
  uint32_t address, octet_bytes;
  uint32_t unit_bytes = kVectorBytes;  // where rows run along M or N and not along K: between each 64 of those
  uint32_t row_bytes = kRowBytes;      // or 64 or 32

  __device__ __forceinline__ uint64_t descriptor(uint32_t bytes) const {
    const uint32_t swizzle = row_bytes == kRowBytes ? 1 : row_bytes == kRowBytes / 2 ? 2 : 3;
    const uint32_t low = (address >> 4) + ((unit_bytes >> 4 << 16) + (bytes >> 4));
    return uint64_t{octet_bytes >> 4 | swizzle << 30} << 32 | low;
  }
};

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Waits for every wgmma, and keeps the compiler from reading the accumulators any earlier.
template <typename Sum, int kCount>
__device__ __forceinline__ void wgmma_await_all(Sum (&d)[kCount]) {
  wgmma_wait<0>();
  VK_EACH(i, kCount) {
    if constexpr (std::is_same_v<Sum, int>) {
      asm volatile("" : "+r"(d[i])::"memory");
    } else {
      asm volatile("" : "+f"(d[i])::"memory");
    }
  }
}

}  // namespace vk::sm90
