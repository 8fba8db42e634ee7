// The twin of csrc/sm80/ptx.cuh. A copy spoils its target at once, and lands at the last moment.
#pragma once

#include "common/launch.cuh"

namespace vk::sm80 {

inline char* shared_memory() { return simulator::shared.data(); }

template <typename Word>
void copy_async(char* to, const void* from, bool real) {
  simulator::require_shared(to, sizeof(Word));
  if (reinterpret_cast<uintptr_t>(from) % sizeof(Word) != 0) simulator::fault = "a misaligned copy";
  if (simulator::fault != nullptr) return;
  std::memset(to, 0xff, sizeof(Word));
  simulator::self().groups.back().push_back({to, real ? from : nullptr, sizeof(Word)});
}

inline void commit_copies() { simulator::self().groups.emplace_back(); }

template <int kPending>
void await_copies() {
  for (auto& groups = simulator::self().groups; groups.size() > kPending + 1; groups.pop_front()) {
    for (const auto [to, from, bytes] : groups.front()) from ? std::memcpy(to, from, bytes) : std::memset(to, 0, bytes);
  }
}

inline uint4 load_matrices(const char* row) {
  simulator::require_shared(row, kVectorBytes);
  const uint4 own = simulator::fault == nullptr ? *reinterpret_cast<const uint4*>(row) : uint4{};
  const uint4* rows = simulator::exchange(own);
  const auto word = [&](int matrix) { return (&rows[matrix * 8 + simulator::lane() / 4].x)[simulator::lane() % 4]; };
  return {word(0), word(1), word(2), word(3)};
}

}  // namespace vk::sm80
