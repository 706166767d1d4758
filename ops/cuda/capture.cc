#include "cuda/capture.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "cuda/decision.h"
#include "cuda/memory.h"
#include "cuda/pause.h"
#include "xla/ffi/api/ffi.h"

namespace gtrees::cuda {
namespace {

namespace ffi = xla::ffi;

std::mutex armed_mutex;
Capture* armed = nullptr;  // Guarded by armed_mutex, like the capture itself while it is armed.

std::vector<Allocation> allocations_named_in(const Observation& observation) {
  constexpr uint64_t kLowestAddress = kMiB;
  constexpr uint64_t kAddressLimit = uint64_t{1} << 57;
  std::map<Address, Allocation> found;
  for (const Arguments& arguments : observation.arguments) {
    for (size_t position = 0; position + 8 <= arguments.size(); position += 4) {
      uint64_t word = 0;
      std::memcpy(&word, &arguments[position], sizeof word);
      if (word < kLowestAddress || word >= kAddressLimit) continue;
      auto known = found.upper_bound(word);
      if (known != found.begin() && (--known)->second.extent.contains(word)) continue;
      const auto holds_word = [&](const Workspace& each) { return each.extent.contains(word); };
      if (std::ranges::any_of(observation.workspaces, holds_word)) continue;
      if (const auto allocation = allocation_at(word)) {
        found.emplace(allocation->extent.base, *allocation);
      }
    }
  }
  std::vector<Allocation> allocations;
  allocations.reserve(found.size());
  for (const auto& [base, allocation] : found) allocations.push_back(allocation);
  return allocations;
}

ffi::Error reveal_stream(CUstream stream, ffi::ResultBufferR1<ffi::U32> result) try {
  const auto address = reinterpret_cast<CUdeviceptr>(result->untyped_data());
  // A copy from pageable memory has read its source by the time that it returns.
  GTREES_CU(cuMemcpyHtoDAsync, address, static_cast<void*>(&stream), sizeof(Address), stream);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace

struct Capture::Handlers {
  static ffi::Error begin(CUstream stream, ffi::RemainingArgs /*results*/) try {
    // The pause comes first, as a thread that has Python's lock may wait for the mutex.
    begin_pause();
    const std::scoped_lock lock(armed_mutex);
    if (armed == nullptr) throw std::runtime_error("gtrees: no capture is armed");
    if (armed->is_rehearsal_) {
      end_pause();
      return ffi::Error::Success();
    }
    // Relaxed, so that threads outside Python may go on using CUDA.
    GTREES_CU(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
    armed->capturing_ = stream;
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    end_pause();
    return ffi::Error::Internal(error.what());
  }

  static ffi::Error mark(CUstream stream, int64_t /*number*/, int64_t role, ffi::AnyBuffer flag,
                         ffi::RemainingArgs /*link*/, ffi::Result<ffi::AnyBuffer> link) try {
    const std::scoped_lock lock(armed_mutex);
    // XLA may put a branch that changes nothing after the marker, as no result depends on it.
    if (armed != nullptr && (armed->is_rehearsal_ || armed->graph)) return ffi::Error::Success();
    if (armed == nullptr || armed->capturing_ != stream) {
      return ffi::Error::Internal("gtrees: a loop or a branch is outside the capture");
    }
    Decision decision{static_cast<uint64_t>(role), reinterpret_cast<Address>(flag.untyped_data()),
                      reinterpret_cast<Address>(link->untyped_data())};
    std::array<void*, 3> parameters{&decision.handle, &decision.flag, &decision.link};
    GTREES_CU(cuLaunchKernel, armed->decision_kernel, 1, 1, 1, 1, 1, 1, 0, stream,
              parameters.data(), nullptr);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }

  // Errors are kept for finish(): the stream is sound again, and XLA need not know.
  static ffi::Error end(ffi::RemainingArgs results) {
    const std::scoped_lock lock(armed_mutex);
    if (armed == nullptr) return ffi::Error::Internal("gtrees: no capture is armed");
    if (armed->is_rehearsal_) return ffi::Error::Success();
    try {
      CUgraph graph = nullptr;
      GTREES_CU(cuStreamEndCapture, std::exchange(armed->capturing_, nullptr), &graph);
      end_pause();
      armed->graph.reset(graph);
      std::vector<Address> operands;
      for (size_t i = 0; i < results.size(); ++i) {
        auto buffer = results.get<ffi::AnyBuffer>(i);
        if (!buffer.has_value()) throw Refused("a result is no array");
        const bool empty = buffer->size_bytes() == 0;
        operands.push_back(empty ? 0 : reinterpret_cast<Address>(buffer->untyped_data()));
      }
      armed->read(operands);
    } catch (...) {
      end_pause();
      armed->error_ = std::current_exception();
    }
    return ffi::Error::Success();
  }
};

void Capture::arm() {
  const std::scoped_lock lock(armed_mutex);
  if (armed != nullptr) throw std::logic_error("another capture is armed");
  armed = this;
}

void Capture::arm_for_rehearsal() {
  is_rehearsal_ = true;
  arm();
}

void Capture::disarm() noexcept {
  const std::scoped_lock lock(armed_mutex);
  if (armed == this) armed = nullptr;
  if (capturing_ == nullptr) return;
  CUgraph partial = nullptr;
  driver().cuStreamEndCapture(std::exchange(capturing_, nullptr), &partial);
  end_pause();
  const Graph discarded(partial);
}

bool Capture::cancel() {
  const std::scoped_lock lock(armed_mutex);
  if (armed != this || capturing_ != nullptr || graph || error_) return false;
  armed = nullptr;
  return true;
}

void Capture::finish(std::vector<Extent> slots) {
  disarm();
  if (error_) std::rethrow_exception(error_);
  if (!graph) throw Refused("XLA did not run the marker");
  observation.slots = std::move(slots);
}

// Runs inside the marker, while XLA's scratch is still allocated.
void Capture::read(const std::vector<Address>& operands) {
  operations = Operation::read_all(graph.get(), observation.workspaces);
  for (const Operation& operation : operations) {
    observation.arguments.push_back(operation.arguments());
  }
  const auto bytes = std::as_bytes(std::span(operands));
  observation.arguments.emplace_back(bytes.begin(), bytes.end());
  observation.allocations = allocations_named_in(observation);
}

XLA_FFI_Handler* Capture::begin_handler() {
  XLA_FFI_DEFINE_HANDLER(
      kBegin, Handlers::begin,
      ffi::Ffi::BindInitialize().Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs());
  return kBegin;
}

XLA_FFI_Handler* Capture::end_handler() {
  XLA_FFI_DEFINE_HANDLER(kEnd, Handlers::end, ffi::Ffi::Bind().RemainingArgs());
  return kEnd;
}

XLA_FFI_Handler* Capture::mark_handler() {
  XLA_FFI_DEFINE_HANDLER(kMark, Handlers::mark,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<CUstream>>()
                             .Attr<int64_t>("number")
                             .Attr<int64_t>("role")
                             .Arg<ffi::AnyBuffer>()
                             .RemainingArgs()
                             .Ret<ffi::AnyBuffer>());
  return kMark;
}

XLA_FFI_Handler* reveal_stream_handler() {
  XLA_FFI_DEFINE_HANDLER(
      kReveal, reveal_stream,
      ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>().Ret<ffi::BufferR1<ffi::U32>>());
  return kReveal;
}

}  // namespace gtrees::cuda
