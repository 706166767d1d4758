// One device's pools, graph trees and queue, behind one lock.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/cell.h"
#include "core/pool.h"
#include "core/recordings.h"
#include "core/scalars.h"
#include "core/timeline.h"
#include "core/tree.h"

namespace gtrees {

inline constexpr int kNoInput = -1;

struct Slots {
  std::vector<size_t> input_sizes;
  std::vector<size_t> output_sizes;
  // For each output, the donated input that the executable overwrites with it, or kNoInput.
  std::vector<int> aliases;
  size_t scratch_size = 0;
};

// A compiled function and what one runtime has learnt about it.
class Subgraph {
 public:
  Subgraph(Slots slots, std::shared_ptr<Executable> executable, size_t max_recordings);
  const Slots& slots() const { return slots_; }
  // Tells reports whose results they list. Call it before the first launch.
  void set_name(const std::string& function);

 private:
  friend class Runtime;

  const Slots slots_;
  const bool is_long_;  // Its launches take so long that marking them all costs nothing.
  // The rest is guarded by the runtime's mutex.
  Producer producer_;
  std::vector<std::shared_ptr<Origin>> origins_;
  Recordings recordings_;
  uint64_t launches_ = 0;
  uint64_t trims_seen_ = 0;
};

struct Input {
  Address address = 0;
  Hold cell;             // Null for memory that is not the pool's.
  bool on_host = false;  // Read before the launch returns, if the queue is not inline.
  // The caller gives up the value, and `cell` is its only hold: it may be overwritten.
  bool handed_on = false;
};

// One launch. Reuse the object, and no memory is allocated for it.
struct Call {
  std::vector<Input> inputs;
  Pool* pool = nullptr;  // Of the outputs. Inputs may be in any pool of the device.
  StackPtr stack;        // For the history. The launch may take it.
  // Set by the launch.
  std::vector<Hold> outputs;
  std::vector<Address> addresses;
};

struct Outcome {
  bool recorded;
  bool restored;
  size_t repointed_slots;
  // For the log. See Recordings::Choice.
  bool evicted = false;
  double seconds = 0;
  size_t recording_count = 0;
};

struct Usage {
  size_t live_bytes;  // Results, rounded up to whole blocks.
  size_t scratch_bytes;
  size_t reserved_bytes;
  size_t nodes;
};

// Thread-safe. It must outlive every hold on its cells.
//
// It has a default pool, for which a null `pool` stands, and those that open_pool() adds. When the
// default pool or the device is full, a launch throws OutOfMemory, and the caller can run plain. At
// the limit of any other pool it throws PoolError.
class Runtime {
 public:
  Runtime(MemorySource& source, Queue& queue);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;

  // Finds memory for the outputs and queues the subgraph; on an inline queue the caller then runs
  // it on `call.addresses`. If this throws, no input has been changed.
  Outcome launch(Subgraph& subgraph, Call& call);
  // Maps the memory that the subgraph's first launches will need, if it can be had.
  void prepare(Subgraph& subgraph, Pool* pool = nullptr);
  // Returns how many there were. Launches that are queued still run.
  size_t drop_recordings(Subgraph& subgraph);
  // Launches the latest recording again, whatever its memory holds by now. Only for measuring.
  void relaunch(Subgraph& subgraph);
  // A fresh block of the heap, for work that is queued from now on. Throws OutOfMemory for the
  // default pool and PoolError for any other.
  Hold allocate(size_t nbytes, Pool* pool = nullptr, StackPtr stack = nullptr);
  // The same for a value that the caller's own copies fill. Throws OutOfMemory.
  enum Copy : uint8_t { kResized, kMoved };
  Hold allocate_copy(size_t nbytes, size_t bucket, Copy kind, StackPtr stack);

  // Reads go through this, and do not take the runtime's lock.
  Timeline& timeline() { return timeline_; }

  Pool* open_pool(size_t roundup_power2_divisions = 0);
  // The pool goes once its last cell has died. Waits for the queue.
  void close_pool(Pool* pool);
  // Returns `action(*pool)`, run under the lock with all deaths collected.
  template <typename Action>
  auto with_pool(Pool* pool, Action action, StackPtr stack = nullptr) {
    const Turn turn(*this, std::move(stack));
    return action(pool_or_default(pool));
  }
  void set_limit(size_t nbytes, Pool* pool = nullptr);

  // Forgets the graph trees and gives all free pages back. Waits for the queue.
  void trim();
  // Lets the scratch shrink to what later launches need.
  void release_scratch();

  // These two cover `only` that pool, or else the whole device.
  Statistics statistics(Pool* only = nullptr);
  Snapshot snapshot(Pool* only = nullptr, bool with_events = true);

  void reset_peaks();
  Usage usage();

  // Keeps this many of the latest events; 0 turns the history off.
  void set_history(size_t capacity);
  // Overwrites each block as it dies, so that a stale read shows.
  void set_poison(bool poison);

  // These two surround a fork, so that the child has no launch of another thread half done.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  // Holds the lock, and starts by collecting the deaths.
  struct Turn {
    explicit Turn(Runtime& runtime, StackPtr&& stack = nullptr)
        : lock(runtime.mutex_), scope(runtime.history_, std::move(stack)) {
      runtime.collect_deaths();
    }

    std::scoped_lock<std::mutex> lock;
    History::Scope scope;
  };

  Pool& pool_or_default(Pool* pool) { return pool != nullptr ? *pool : pools_.front(); }
  void collect_deaths();
  void drop_closed_pools();
  void trim_locked(Pool* only);
  void make_room(Pool& pool, const OutOfMemory& error);
  void give_up(Pool& pool, const OutOfMemory& error, size_t asked_bytes, bool can_run_plain);
  bool allocate_with_retry(Subgraph& subgraph, Call& call, Pool& pool);
  bool allocate_outputs(Subgraph& subgraph, Call& call, Pool& pool);
  Hold allocate_in_heap(Pool& pool, size_t nbytes, const std::shared_ptr<Origin>& origin,
                        size_t bucket = 0);
  bool wants_marks(const Subgraph& subgraph);
  void stamp_outputs(const Subgraph& subgraph, Call& call);
  size_t scratch_needed(const Slots& slots, const Call& call) const;
  void fill_addresses(const Subgraph& subgraph, Call& call, Address scratch);
  void upload_inputs(const Subgraph& subgraph, Call& call, Address scratch);
  Recordings::Choice choose_recording(Subgraph& subgraph, const Call& call) const;

  MemorySource& source_;
  Queue& queue_;
  Deaths deaths_;
  Timeline timeline_;

  std::mutex mutex_;  // Guards all below.
  Statistics statistics_;
  History history_;
  std::list<Pool> pools_;
  std::vector<Pool*> closed_pools_;
  uint64_t pools_opened_ = 0;
  uint64_t trims_ = 0;
  bool poison_ = false;
  const std::array<std::shared_ptr<Origin>, 2> of_copies_{
      std::make_shared<Origin>("pad_to_bucket and trim"),
      std::make_shared<Origin>("a move between devices")};
  std::vector<uint8_t> wanted_;
  std::vector<Upload> uploads_;
  Scalars scalars_;
};

}  // namespace gtrees
