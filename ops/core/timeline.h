// Knows how far a queue has got, so that a read need not wait for the launches after its value's.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "core/backend.h"
#include "core/cell.h"

namespace gtrees {

// A mark is a fence with the position of the last launch before it. Making one costs about as much
// as a tiny launch, so most launches have none, and a read then waits for the next mark or else for
// the whole queue. Which launches are marked changes only how long a read takes.
//
// Thread-safe. A caller holds the cell that it asks about, so no launch can overwrite its block.
class Timeline {
 public:
  // A subgraph is marked for this many launches when it is new, and after a mark has saved a wait.
  static constexpr int kMarkedLaunches = 64;
  // After that a late read must wait this many launches before it can ask for marks again.
  static constexpr int kRestingLaunches = 512;
  // One launch in so many is marked, as only a mark shows that JAX's work is holding up its reads.
  static constexpr uint64_t kLaunchesBetweenProbes = 256;

  explicit Timeline(Queue& queue) : queue_(queue) {}

  // Whether to mark this launch of a subgraph, whose launches count from 1. Call it once for each.
  bool wants_marks(uint64_t producer, uint64_t launch);
  // Call it after queueing the work that fills a cell.
  Stamp stamp(uint64_t producer = 0) { return {++queued_, producer}; }
  // Marks the latest position, unless it has a mark.
  void mark() noexcept;

  void read(void* to, const Cell& cell);
  void wait(const Cell& cell);
  bool is_ready(const Cell& cell);
  // Keeps the work that is queued from now on from holding up a read of the cell.
  void expect_read(const Cell& cell);
  void wait_for_all();

 private:
  struct Mark {
    uint64_t position = 0;
    std::shared_ptr<Fence> fence;
  };

  bool has_finished(Stamp stamp) const { return stamp.position <= finished_; }
  bool is_late(Stamp stamp) const { return stamp.position < queued_; }
  Mark mark_after(Stamp stamp);
  bool wait_for_mark(Stamp stamp);
  void finish(uint64_t position);
  std::atomic<int>& countdown(uint64_t producer) {
    return countdowns_[producer % countdowns_.size()];
  }
  void keep_marking(Stamp stamp) { countdown(stamp.producer) = kRestingLaunches + kMarkedLaunches; }

  Queue& queue_;
  std::atomic<uint64_t> queued_ = 0;
  std::atomic<uint64_t> marked_ = 0;    // The position of the latest mark.
  std::atomic<uint64_t> finished_ = 0;  // The queue is known to have got at least this far.
  // Each subgraph's launches until its rest ends. A result may outlive its subgraph, so they are
  // kept here, and subgraphs that share one only get more marks.
  std::array<std::atomic<int>, 1024> countdowns_{};

  std::mutex mutex_;        // Never held during a call to the queue.
  std::deque<Mark> marks_;  // Guarded by mutex_. Sorted, and all after `finished_`.
};

inline bool Timeline::wants_marks(uint64_t producer, uint64_t launch) {
  std::atomic<int>& left = countdown(producer);
  const bool is_asked_for = left.load(std::memory_order_relaxed) > 0 && left-- > kRestingLaunches;
  return is_asked_for || launch <= kMarkedLaunches || launch % kLaunchesBetweenProbes == 0;
}

}  // namespace gtrees
