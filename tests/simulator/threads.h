// Runs a block's threads as fibers on one CPU core, so that CI checks the real kernels without a GPU.
//
// It is as unkind as the hardware may be: a warp runs as far ahead as barriers let it, and shared memory starts
// as NaN and is allocated to the byte.
#pragma once

#include <ucontext.h>
#include <vector_functions.h>

#include <array>
#include <bit>
#include <cmath>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <functional>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/problem.h"

#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

inline uint3 threadIdx, blockIdx;

namespace simulator {

using vk::kWarp;

struct Copy {
  char* to;
  const void* from;  // null for zeros
  size_t bytes;
};

struct Barrier {
  int arrived = 0, generation = 0;
};

struct Thread {
  ucontext_t start;
  jmp_buf context;  // a jump, unlike swapcontext, makes no system call
  std::vector<char> stack = std::vector<char>(1 << 16);
  std::function<bool()> awaited;  // says whether the thread may go on
  int exchanges = 0;
  bool started = false, finished = false;
  std::deque<std::vector<Copy>> groups{1};  // the last is still open

  bool ready() const { return !finished && (!awaited || awaited()); }
};

struct Warp {
  Barrier barrier;
  alignas(16) char mail[2][kWarp * 32];
};

inline jmp_buf scheduler;
inline std::vector<Thread> threads;
inline std::vector<Warp> warps;
inline std::vector<char> shared;
inline Barrier block_barrier;
inline std::function<void()> kernel;
inline const char* fault = nullptr;

inline Thread& self() { return threads[threadIdx.x]; }
inline int lane() { return threadIdx.x % kWarp; }

// Lets the other threads run until `changed` returns true.
inline void await_change(std::function<bool()> changed) {
  self().awaited = std::move(changed);
  if (_setjmp(self().context) == 0) _longjmp(scheduler, 1);
}

inline void await(Barrier& barrier, int count) {
  const int generation = barrier.generation;
  if (++barrier.arrived == count) barrier = {0, generation + 1};
  await_change([&barrier, generation] { return barrier.generation != generation; });
}

// Every lane's value.
template <typename T>
const T* exchange(const T& own) {
  Warp& warp = warps[threadIdx.x / kWarp];
  T* all = reinterpret_cast<T*>(warp.mail[self().exchanges++ % 2]);
  all[lane()] = own;
  await(warp.barrier, kWarp);
  return all;
}

inline void require_shared(const char* address, size_t bytes) {
  const size_t offset = address - shared.data();
  if (offset % bytes != 0 || offset > shared.size() - bytes) fault = "a bad address in shared memory";
}

[[gnu::noinline]] inline void resume(Thread& thread) {
  if (_setjmp(scheduler) != 0) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  setcontext(&thread.start);
}

[[noreturn]] inline void run_thread() {
  for (;;) {
    kernel();
    self().finished = true;
    if (_setjmp(self().context) == 0) _longjmp(scheduler, 1);  // until the next block
  }
}

inline bool run_warp(int warp) {
  bool moved = false;
  for (bool again = true; again;) {
    again = false;
    for (threadIdx.x = warp * kWarp; threadIdx.x < (warp + 1u) * kWarp; ++threadIdx.x) {
      if (!self().ready()) continue;
      resume(self());
      moved = again = true;
    }
  }
  return moved;
}

inline void run_block(bool backwards) {
  for (Thread& thread : threads) {
    thread.awaited = nullptr, thread.finished = false, thread.groups = {{}};
    if (thread.started) continue;
    getcontext(&thread.start);
    thread.start.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
    makecontext(&thread.start, run_thread, 0);
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t warp = 0; warp < warps.size(); ++warp) moved |= run_warp(backwards ? warps.size() - 1 - warp : warp);
  }
  for (const Thread& thread : threads) {
    if (!thread.finished) fault = "a deadlock";
  }
}

inline void run_grid(int64_t blocks, int thread_count, int shared_bytes, std::function<void()> body) {
  threads.resize(thread_count);
  warps.assign(thread_count / kWarp, {});
  for (Thread& thread : threads) thread.exchanges = 0, thread.started = false;
  kernel = body, block_barrier = {}, fault = nullptr;
  for (blockIdx.x = 0; blockIdx.x < blocks && fault == nullptr; ++blockIdx.x) {
    shared = std::vector<char>(shared_bytes, char(0xff));
    run_block(blockIdx.x % 2);
  }
  if (fault != nullptr) throw std::runtime_error(fault);
}

}  // namespace simulator

inline void __syncthreads() { simulator::await(simulator::block_barrier, simulator::threads.size()); }
inline void __syncwarp() { simulator::exchange(0); }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline void __trap() { simulator::fault = "a trap"; }
inline float __shfl_xor_sync(unsigned, float value, int mask) {
  return simulator::exchange(value)[simulator::lane() ^ mask];
}
inline int __shfl_sync(unsigned, int value, int lane) { return simulator::exchange(value)[lane]; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}
