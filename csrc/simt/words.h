// Loads and stores under a condition, at `base[index * step]`.
//
// On a GPU each is one predicated instruction, which takes place if `valid` has any bit set. Left to itself the
// compiler branches around every store.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "common/problem.h"

namespace vk::simt {

// kBytes as they lie in memory, in the low bits of as many registers as they need.
template <int kBytes>
struct Words {
  uint32_t at[(kBytes + 3) / 4];
};

template <typename T>
VK_PORTABLE T* stepped(T* base, int index, int step) {
#ifdef __CUDA_ARCH__
  if (index != 0) asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(base) : "r"(step), "r"(index * int{sizeof(T)}));
  return base;
#else
  return base + int64_t{index} * step;
#endif
}

#ifdef __CUDA_ARCH__
#define VK_IF(operand, access) "{.reg .pred p; setp.ne.u32 p, " operand ", 0; @p " access ";}"

// Zeros, unless `valid`.
template <int kBytes, typename T>
__device__ __forceinline__ Words<kBytes> load_words(const T* base, int index, int step, uint32_t valid) {
  const T* const from = stepped(base, index, step);
  Words<kBytes> w{};
  if constexpr (kBytes == 1) {
    asm volatile(VK_IF("%2", "ld.global.u8 %0, [%1]") : "+r"(w.at[0]) : "l"(from), "r"(valid));
  } else if constexpr (kBytes == 2) {
    asm volatile(VK_IF("%2", "ld.global.u16 %0, [%1]") : "+r"(w.at[0]) : "l"(from), "r"(valid));
  } else if constexpr (kBytes == 4) {
    asm volatile(VK_IF("%2", "ld.global.u32 %0, [%1]") : "+r"(w.at[0]) : "l"(from), "r"(valid));
  } else if constexpr (kBytes == 8) {
    asm volatile(VK_IF("%3", "ld.global.v2.u32 {%0, %1}, [%2]") : "+r"(w.at[0]), "+r"(w.at[1]) : "l"(from), "r"(valid));
  } else {
    asm volatile(VK_IF("%5", "ld.global.v4.u32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(w.at[0]), "+r"(w.at[1]), "+r"(w.at[2]), "+r"(w.at[3])
                 : "l"(from), "r"(valid));
  }
  return w;
}

template <int kBytes, typename T>
__device__ __forceinline__ void store_words(T* base, int index, int step, uint32_t valid, const Words<kBytes>& w) {
  const T* const to = stepped(base, index, step);
  if constexpr (kBytes == 1) {
    asm volatile(VK_IF("%0", "st.global.u8 [%1], %2")::"r"(valid), "l"(to), "r"(w.at[0]));
  } else if constexpr (kBytes == 2) {
    asm volatile(VK_IF("%0", "st.global.u16 [%1], %2")::"r"(valid), "l"(to), "r"(w.at[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile(VK_IF("%0", "st.global.u32 [%1], %2")::"r"(valid), "l"(to), "r"(w.at[0]));
  } else if constexpr (kBytes == 8) {
    asm volatile(VK_IF("%0", "st.global.v2.u32 [%1], {%2, %3}")::"r"(valid), "l"(to), "r"(w.at[0]), "r"(w.at[1]));
  } else {
    asm volatile(VK_IF("%0", "st.global.v4.u32 [%1], {%2, %3, %4, %5}")::"r"(valid), "l"(to), "r"(w.at[0]),
                 "r"(w.at[1]), "r"(w.at[2]), "r"(w.at[3]));
  }
}

#undef VK_IF
#else
// The host refuses what a GPU would: tests then catch a plan that asks for vectors where there are none.
template <int kBytes, typename T>
T* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % kBytes != 0) throw std::logic_error("a misaligned access");
  return address;
}

template <int kBytes, typename T>
Words<kBytes> load_words(const T* base, int index, int step, uint32_t valid) {
  Words<kBytes> words{};
  if (valid) memcpy(&words, aligned<kBytes>(stepped(base, index, step)), kBytes);
  return words;
}

template <int kBytes, typename T>
void store_words(T* base, int index, int step, uint32_t valid, const Words<kBytes>& words) {
  if (valid) memcpy(static_cast<void*>(aligned<kBytes>(stepped(base, index, step))), &words, kBytes);
}
#endif

}  // namespace vk::simt
