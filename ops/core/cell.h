// A result's memory, and how its death reaches the runtime.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/allocator.h"
#include "core/hash.h"

namespace gtrees {

struct Cell;
class Pool;

// How many results of one output slot are alive. A slot whose results pile up, as under
// `losses.append(loss)`, escapes to the heap: in the arena each would be a new state of the tree.
class Origin {
 public:
  explicit Origin(std::string name = "a result") : name(std::move(name)) {}

  int64_t alive() const { return in_arena_ + in_heap_; }
  bool escapes() const { return in_arena_ >= allowance_; }
  void count(bool in_arena, int change) { (in_arena ? in_arena_ : in_heap_) += change; }

  // Called now and then. Ends an escape once the results have stopped piling up.
  void review() {
    if (escapes() && in_heap_ <= in_heap_at_review_) {
      allowance_ = std::min(in_arena_ + kAllowance, 4 * kAllowance);
    }
    in_heap_at_review_ = in_heap_;
  }

  std::string name;  // What reports call these results. Never empty.

 private:
  static constexpr int64_t kAllowance = 12;

  int64_t in_arena_ = 0;
  int64_t in_heap_ = 0;
  int64_t in_heap_at_review_ = 0;
  int64_t allowance_ = kAllowance;
};

// Cells that nobody holds any more. Any thread may post, without a lock.
class Deaths {
 public:
  void post(Cell* cell) noexcept;
  // The cells posted so far, linked through `next_dead`.
  Cell* take() noexcept { return head_.load() == nullptr ? nullptr : head_.exchange(nullptr); }

 private:
  std::atomic<Cell*> head_ = nullptr;
};

// Where in its queue a value is made, and by which subgraph. See Timeline.
struct Stamp {
  uint64_t position = UINT64_MAX;  // Without a position, a read waits for the whole queue.
  uint64_t producer = 0;
};

// One block and the value in it. An arena cell is made for its block and outlives its values:
// replays fill it again.
struct Cell {
  Cell() = default;
  explicit Cell(Block block)
      : block(block),
        hash(hash_combine(hash_combine(0, block.address), block.nbytes)),
        in_arena(true) {}

  void hold() noexcept { holders.fetch_add(1, std::memory_order_relaxed); }
  void release() noexcept {
    if (holders.fetch_sub(1, std::memory_order_acq_rel) == 1) deaths->post(this);
  }
  uint32_t holder_count() const noexcept { return holders.load(std::memory_order_acquire); }

  Block block{};
  const uint64_t hash = 0;  // Of an arena cell's block.
  const bool in_arena = false;
  // Guarded by the runtime's mutex. Stays true until the runtime has collected the death.
  bool live = false;
  std::atomic<uint32_t> holders = 0;
  Deaths* deaths = nullptr;
  Cell* next_dead = nullptr;
  Pool* pool = nullptr;
  size_t size = 0;  // As its pool rounds it.
  Stamp stamp;      // Set by whoever fills the block, before others hold the value.
  // These three are guarded by the runtime's mutex.
  std::shared_ptr<Origin> origin;
  StackPtr stack;
  Allocator::Range* range = nullptr;  // Of a heap cell that is in use.
};

inline void Deaths::post(Cell* cell) noexcept {
  cell->next_dead = head_.load(std::memory_order_relaxed);
  while (!head_.compare_exchange_weak(cell->next_dead, cell)) {
  }
}

struct ReleaseCell {
  void operator()(Cell* cell) const noexcept { cell->release(); }
};
// Keeps a value from being overwritten.
using Hold = std::unique_ptr<Cell, ReleaseCell>;

inline Hold hold(Cell* cell) {
  cell->hold();
  return Hold(cell);
}

}  // namespace gtrees
