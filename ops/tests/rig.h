// A runtime on the late back end, used as the Python layer uses it, with every value checked.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/runtime.h"
#include "tests/late_backend.h"

namespace gtrees::test {

class Rig;

struct Array {
  Array(Rig& rig, size_t nbytes, Tag tag) : rig(rig), nbytes(nbytes), tag(tag) {}
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  // Queues one last read, as when a result is given to a slow call and then dropped.
  ~Array();

  Rig& rig;
  const size_t nbytes;
  const Tag tag;        // What it must hold.
  Address address = 0;  // 0 on the host, and once it has been overwritten by donation.
  Hold cell;
};

using Value = std::shared_ptr<Array>;
using Values = std::vector<Value>;
using Sizes = std::vector<size_t>;

struct Function {
  std::shared_ptr<Kernel> kernel;
  std::unique_ptr<Subgraph> subgraph;
  Pool* pool = nullptr;
};

struct Counts {
  size_t calls = 0;
  size_t recordings = 0;
  size_t restores = 0;
  size_t repoints = 0;
  size_t repointed_slots = 0;
};

// Thread-safe. It must outlive its values and functions.
class Rig {
 public:
  static constexpr size_t kMaxRecordings = 16;

  explicit Rig(uint64_t seed = 0);
  ~Rig() { queue.wait(); }

  // The first `donated` outputs replace the inputs at the same positions.
  Function function(Sizes inputs, Sizes outputs, size_t scratch = 0, size_t donated = 0);
  Value on_host(size_t nbytes);
  // On the device but outside the pool, at an address that never comes back.
  Value foreign(size_t nbytes);
  Values foreign(const Sizes& sizes);

  // A donated input is overwritten if `inputs` is its only owner. Unless this throws, `inputs` is
  // left empty.
  Values call(Function& function, Values&& inputs);

  // Reads a result as a user does, and fails the test unless it has its tag.
  void read(const Array& array);
  // Queues a read that compares the array with its tag.
  void expect_intact(const Array& array);
  // Runs the queue and fails the test on any fault so far.
  void verify();

  // What has been counted since the last `take_counts`.
  Counts counts();
  Counts take_counts();
  size_t live_bytes() const { return live_bytes_; }
  size_t peak_live_bytes() const { return peak_live_bytes_; }

  ShadowMemory memory;
  LateQueue queue;
  Runtime runtime;

 private:
  friend struct Array;

  void count(const Outcome& outcome);

  Address foreign_base_;
  std::atomic<size_t> foreign_bytes_ = 0;
  std::atomic<Tag> next_tag_ = 1;
  std::atomic<size_t> live_bytes_ = 0;
  std::mutex mutex_;  // Guards the two below.
  size_t peak_live_bytes_ = 0;
  Counts counts_;
};

// An allocator by itself.
struct AllocatorRig {
  ShadowMemory memory;
  Budget budget;
  Allocator allocator{memory, budget};
};

template <typename T>
std::vector<T> join(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace gtrees::test
