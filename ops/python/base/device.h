// One JAX device with its runtime. Devices live until the process ends.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "core/runtime.h"
#include "python/base/jax.h"

namespace gtrees::python {

// Guarded by the GIL. gtrees.stats documents them.
struct Counters {
  uint64_t calls = 0;
  uint64_t traces = 0;
  uint64_t compiles = 0;
  uint64_t captures = 0;
  uint64_t recordings = 0;
  uint64_t replays = 0;
  uint64_t repoints = 0;
  uint64_t restores = 0;
  uint64_t fallbacks = 0;
  uint64_t handoffs = 0;

  void count(const Outcome& outcome) {
    ++(outcome.recorded ? recordings : replays);
    restores += outcome.restored ? 1 : 0;
    repoints += outcome.repointed_slots;
  }
};

class Device {
 public:
  // Cheap: a device takes no memory until it is started.
  static Device& of(nb::handle jax_device);
  static std::vector<Device*> all();

  void start(std::unique_ptr<MemorySource> memory, std::unique_ptr<Queue> queue);
  bool is_started() const { return runtime_ != nullptr; }
  MemorySource& memory() const { return *memory_; }
  Queue& queue() const { return *queue_; }
  // Calls into it may wait for its lock, so release the GIL first.
  Runtime& runtime() const { return *runtime_; }

  // Calls into it may wait for the queue, so release the GIL first.
  Timeline& timeline() const { return runtime_->timeline(); }

  // Keeps arrays alive until the work queued so far has ended.
  void keep_until_done(std::vector<std::shared_ptr<nb::object>> arrays);
  void drop_finished();
  void wait();

  // How many events each device keeps, those that start later included.
  static inline size_t history_capacity = 0;

  nb::object jax_device;
  nb::object default_memory_kind;
  Counters counters;

 private:
  struct Kept {
    std::shared_ptr<Fence> fence;
    std::vector<std::shared_ptr<nb::object>> arrays;
  };

  std::unique_ptr<MemorySource> memory_;
  std::unique_ptr<Queue> queue_;
  std::unique_ptr<Runtime> runtime_;
  std::deque<Kept> kept_;  // Guarded by the GIL.
};

void bind_device(nb::module_& module);

}  // namespace gtrees::python
