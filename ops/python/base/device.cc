#include "python/base/device.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>

#include "cpu/host.h"

namespace gtrees::python {
namespace {

// XLA lets as many launches be in flight.
constexpr size_t kMaxKeptLaunches = 32;

std::unordered_map<PyObject*, Device*>& devices() {
  static auto* const kDevices = new std::unordered_map<PyObject*, Device*>();
  return *kDevices;
}

// The runtimes that a forked child can go on using, which are the CPU's. None of them waits for
// anything under its lock, so the thread that forks can take all of those.
class ForkableRuntimes {
 public:
  static void add(Runtime& runtime) {
    [[maybe_unused]] static const int kStatus = pthread_atfork(lock, unlock, unlock);
    const std::scoped_lock guard(all().mutex_);
    all().runtimes_.push_back(&runtime);
  }

 private:
  static ForkableRuntimes& all() {
    static auto* const kAll = new ForkableRuntimes();
    return *kAll;
  }

  static void lock() {
    all().mutex_.lock();
    for (Runtime* runtime : all().runtimes_) runtime->lock();
  }

  static void unlock() {
    for (Runtime* runtime : all().runtimes_) runtime->unlock();
    all().mutex_.unlock();
  }

  std::mutex mutex_;  // A thread may fork without the GIL.
  std::vector<Runtime*> runtimes_;
};

Runtime& started_runtime(const Device& device) {
  if (!device.is_started()) throw std::invalid_argument("the device has not been started");
  return device.runtime();
}

}  // namespace

Device& Device::of(nb::handle jax_device) {
  if (const auto known = devices().find(jax_device.ptr()); known != devices().end()) {
    return *known->second;
  }
  nb::object memory_kind = jax_device.attr("default_memory")().attr("kind");
  Device*& device = devices()[jax_device.ptr()];
  if (device == nullptr) {
    device = new Device();
    device->jax_device = nb::borrow(jax_device);
    device->default_memory_kind = std::move(memory_kind);
  }
  return *device;
}

std::vector<Device*> Device::all() {
  std::vector<Device*> all;
  for (const auto& [jax_device, device] : devices()) all.push_back(device);
  return all;
}

void Device::start(std::unique_ptr<MemorySource> memory, std::unique_ptr<Queue> queue) {
  if (is_started()) return;
  memory_ = std::move(memory);
  queue_ = std::move(queue);
  runtime_ = std::make_unique<Runtime>(*memory_, *queue_);
  runtime_->set_history(history_capacity);
  if (queue_->is_inline()) ForkableRuntimes::add(*runtime_);
}

void Device::keep_until_done(std::vector<std::shared_ptr<nb::object>> arrays) {
  std::shared_ptr<Fence> oldest = kept_.size() >= kMaxKeptLaunches ? kept_.front().fence : nullptr;
  std::shared_ptr<Fence> fence;
  {
    const nb::gil_scoped_release release;
    fence = queue_->fence();
    if (oldest) oldest->wait();
  }
  kept_.push_back({std::move(fence), std::move(arrays)});
}

void Device::drop_finished() {
  while (!kept_.empty() && kept_.front().fence->passed()) {
    // Freeing an array may release the GIL, so it happens after the deque has changed.
    const Kept finished = std::move(kept_.front());
    kept_.pop_front();
  }
}

void Device::wait() {
  if (!is_started() || queue_->is_inline()) return;
  {
    const nb::gil_scoped_release release;
    timeline().wait_for_all();
  }
  drop_finished();
}

void bind_device(nb::module_& module) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<Counters>(module, "Counters")
      .def(nb::init<>())
      .def_rw("calls", &Counters::calls)
      .def_rw("traces", &Counters::traces)
      .def_rw("compiles", &Counters::compiles)
      .def_rw("captures", &Counters::captures)
      .def_rw("recordings", &Counters::recordings)
      .def_rw("replays", &Counters::replays)
      .def_rw("repoints", &Counters::repoints)
      .def_rw("restores", &Counters::restores)
      .def_rw("fallbacks", &Counters::fallbacks)
      .def_rw("handoffs", &Counters::handoffs);

  nb::class_<Usage>(module, "Usage")
      .def_ro("live_bytes", &Usage::live_bytes)
      .def_ro("scratch_bytes", &Usage::scratch_bytes)
      .def_ro("reserved_bytes", &Usage::reserved_bytes)
      .def_ro("nodes", &Usage::nodes);

  nb::class_<Device>(module, "Device")
      .def_static("of", &Device::of, nb::rv_policy::reference)
      .def_static("all", &Device::all, nb::rv_policy::reference)
      .def_ro("jax_device", &Device::jax_device)
      .def_ro("counters", &Device::counters)
      .def_prop_ro("is_started", &Device::is_started)
      .def("start_cpu", [](Device& device) { device.start(cpu::make_memory(), cpu::make_queue()); })
      .def("wait", &Device::wait)
      .def(
          "trim", [](Device& device) { started_runtime(device).trim(); }, WithoutGil())
      .def(
          "usage", [](Device& device) { return started_runtime(device).usage(); }, WithoutGil())
      .def(
          "configure",
          [](Device& device, std::optional<size_t> limit, bool poison) {
            started_runtime(device).set_limit(limit.value_or(kNoLimit));
            started_runtime(device).set_poison(poison);
          },
          nb::arg("limit").none(), nb::arg("poison"), WithoutGil());
}

}  // namespace gtrees::python
