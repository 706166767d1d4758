// The steps of a capture, for gtrees/_compile/cuda/__init__.py to drive.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cuda/capture.h"
#include "cuda/decision.h"
#include "cuda/graph.h"
#include "cuda/interlude.h"
#include "cuda/kernels.h"
#include "cuda/pause.h"
#include "python/array/dlpack.h"
#include "python/base/device.h"
#include "python/module.h"

namespace gtrees::python {
namespace {

void start(Device& device, uintptr_t stream_handle, Address xla_address) {
  auto* stream = reinterpret_cast<CUstream>(stream_handle);
  std::unique_ptr<cuda::Memory> memory;
  std::unique_ptr<Queue> queue;
  {
    const nb::gil_scoped_release release;
    memory = std::make_unique<cuda::Memory>(cuda::context_of(stream));
    queue = std::make_unique<cuda::Stream>(stream, *memory, xla_address);
  }
  device.start(std::move(memory), std::move(queue));
}

cuda::Stream& stream_of(Device& device) { return dynamic_cast<cuda::Stream&>(device.queue()); }

// Sets whether copies from the host return only when they have arrived, and returns the old value.
bool set_complete_copies(Device& device, bool is_on) {
  constexpr unsigned int kFlag = CU_CTX_SYNC_MEMOPS;
  const cuda::ContextScope scope(stream_of(device).context());
  unsigned int flags = 0;
  GTREES_CU(cuCtxGetFlags, &flags);
  GTREES_CU(cuCtxSetFlags, is_on ? flags | kFlag : flags & ~kFlag);
  return (flags & kFlag) != 0;
}

void finish(cuda::Capture& capture, const std::vector<std::pair<Address, size_t>>& slots) {
  std::vector<Extent> extents;
  extents.reserve(slots.size());
  for (const auto& [base, size] : slots) extents.push_back({base, size});
  capture.finish(std::move(extents));
}

nb::dict bundle(cuda::Stages stages) {
  nb::dict handlers;
  handlers["initialize"] = capsule_of(stages.initialize);
  handlers["execute"] = capsule_of(stages.execute);
  return handlers;
}

// Python ends a thread that asks for the GIL while it exits, which no destructor may stand in the
// way of. So this uses no guard.
void with_gil(const std::function<void()>& function) {
  if (Py_IsInitialized() == 0) return;
  const PyGILState_STATE state = PyGILState_Ensure();
  function();
  PyGILState_Release(state);
}

void bind_kernels(nb::module_& module) {
  module.def("kernel_handler", [] { return capsule_of(cuda::kernel_handler()); });
  module.def("card_of", [](Device& device) {
    const cuda::Card card = cuda::card_of(stream_of(device).context());
    return std::array{card.architecture, card.processors, card.shared_bytes, card.driver};
  });
  module.def("load_kernel",
             [](Device& device, int64_t key, const nb::bytes& code, const std::string& name,
                std::array<unsigned int, 3> shape, int most_local_bytes) {
               const void* data = code.data();
               const nb::gil_scoped_release release;
               cuda::load_kernel(stream_of(device).context(), key, data, name,
                                 {shape[0], shape[1], shape[2]}, most_local_bytes);
             });
}

}  // namespace

void bind_cuda(nb::module_& parent) {
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
  nb::module_ module = parent.def_submodule("cuda");
  const nb::exception<Refused> refused(module, "Refused");
  module.def("load_driver", [] { cuda::driver(); });
  module.def("start", &start);
  bind_kernels(module);
  module.def("begin_handler", [] { return capsule_of(cuda::Capture::begin_handler()); });
  module.def("end_handler", [] { return capsule_of(cuda::Capture::end_handler()); });
  module.def("mark_handler", [] { return capsule_of(cuda::Capture::mark_handler()); });
  module.def("reveal_stream_handler", [] { return capsule_of(cuda::reveal_stream_handler()); });
  module.def("interlude_handler", [] { return capsule_of(cuda::interlude_handler()); });
  module.def("before_interlude_handlers", [] { return bundle(cuda::before_interlude_handlers()); });
  module.def("after_interlude_handlers", [] { return bundle(cuda::after_interlude_handlers()); });
  module.def("set_interlude", &cuda::set_interlude, nb::arg().none());
  cuda::set_locker(&with_gil);
  module.def("allocation_id", [](Device& device, Address address) -> std::optional<uint64_t> {
    const cuda::ContextScope scope(stream_of(device).context());
    const auto allocation = cuda::allocation_at(address);
    return allocation ? std::optional(allocation->id) : std::nullopt;
  });
  // It takes the context's lock, which another thread may hold while its launch waits.
  module.def("set_complete_copies", &set_complete_copies, WithoutGil());
  module.def("dlpack_of_address", [](Address address, nb::handle description) {
    return make_dlpack(address, description, nullptr);
  });

  // Unmapping waits for the device, so it is a call of its own, without the GIL.
  struct DummyHandle {
    std::optional<cuda::DummyRange> range;
  };
  nb::class_<DummyHandle>(module, "DummyRange")
      .def(nb::init<>())
      .def(
          "open",
          [](DummyHandle& self, Device& device, size_t size) {
            return self.range.emplace(dynamic_cast<cuda::Memory&>(device.memory()), size).base();
          },
          WithoutGil())
      .def("close", [](DummyHandle& self) { self.range.reset(); }, WithoutGil());

  nb::class_<cuda::Capture>(module, "Capture")
      .def(nb::init<>())
      .def("arm", &cuda::Capture::arm)
      .def("arm_for_rehearsal", &cuda::Capture::arm_for_rehearsal)
      .def(
          "expect_marks",
          [](cuda::Capture& self, Device& device) {
            self.decision_kernel = cuda::decision_kernel(stream_of(device).context());
          },
          WithoutGil())
      .def("disarm", &cuda::Capture::disarm, WithoutGil())
      .def("cancel", &cuda::Capture::cancel, WithoutGil())
      .def("finish", &finish);

  nb::class_<cuda::Footprint>(module, "Footprint")
      .def_ro("name", &cuda::Footprint::name)
      .def_ro("pointers", &cuda::Footprint::pointers)
      .def_ro("nbytes", &cuda::Footprint::nbytes);

  nb::class_<cuda::CapturedGraph, Executable>(module, "CapturedGraph")
      .def("__init__",
           [](cuda::CapturedGraph* self, Device& device, cuda::Capture& first,
              const cuda::Capture& second, size_t scratch_size, bool has_workspaces) {
             new (self) cuda::CapturedGraph(stream_of(device), first, second, scratch_size,
                                            has_workspaces);
           })
      .def("footprints", &cuda::CapturedGraph::footprints)
      .def("rearrange", &cuda::CapturedGraph::rearrange)
      .def_prop_ro("scratch_size", &cuda::CapturedGraph::scratch_size);
}

}  // namespace gtrees::python
