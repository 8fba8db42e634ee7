// The graphs of one list of launches. A graph holds its addresses, and PyTorch's allocator soon repeats those in a
// loop.
#pragma once

#include <algorithm>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "common/kernel_graph.h"

namespace vk {

class GraphCache {
 public:
  using Key = std::vector<uintptr_t>;

  // Starts the graph of a key that keeps coming back, which `fill` builds once. It returns whether it did.
  template <typename Fill>
  bool start(const Key& key, int device, void* stream, const Fill& fill) {
    const std::lock_guard lock(mutex_);
    Entry& entry = find(key);
    if (!entry.graph) {
      if (++entry.calls < kCallsBeforeGraph || built_ >= kEntries + started_ / kStartsPerBuild) return false;
      auto graph = std::make_unique<KernelGraph>(device);
      fill(graph.get());
      entry.graph = std::move(graph), ++built_;
    }
    entry.graph->start(stream), ++started_;
    return true;
  }

 private:
  static constexpr int kEntries = 8, kCallsBeforeGraph = 2;
  static constexpr int kStartsPerBuild = 16;  // so that wandering addresses cannot cost more than their graphs save

  struct Entry {
    Key key;
    int64_t calls = 0;
    std::unique_ptr<KernelGraph> graph;
  };

  // The entry moves to the front, and a new one pushes out the last.
  Entry& find(const Key& key) {
    const auto found = std::ranges::find(entries_, key, &Entry::key);
    if (found == entries_.end()) {
      if (entries_.size() == kEntries) entries_.pop_back();
      return entries_.emplace_front(Entry{key});
    }
    entries_.splice(entries_.begin(), entries_, found);
    return entries_.front();
  }

  std::mutex mutex_;
  std::list<Entry> entries_;
  int64_t built_ = 0, started_ = 0;
};

}  // namespace vk
