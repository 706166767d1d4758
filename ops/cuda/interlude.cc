#include "cuda/interlude.h"

#include <exception>
#include <utility>

#include "cuda/driver.h"
#include "cuda/pause.h"
#include "xla/ffi/api/ffi.h"

namespace gtrees::cuda {
namespace {

namespace ffi = xla::ffi;

// It is never destroyed, as it may hold an object of Python's.
std::function<void()>& next_interlude() {
  static auto* const kNext = new std::function<void()>();
  return *kNext;
}

ffi::Error interlude(CUstream stream, ffi::RemainingArgs /*link*/,
                     ffi::Result<ffi::AnyBuffer> result) try {
  CUstreamCaptureStatus status{};
  GTREES_CU(cuStreamIsCapturing, stream, &status);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return ffi::Error::Success();
  if (next_interlude()) {
    CUgraph graph = nullptr;  // It belongs to XLA.
    GTREES_CU(cuStreamEndCapture, stream, &graph);
    end_pause();
    std::exchange(next_interlude(), nullptr)();  // Destroying it needs Python's lock too.
    begin_pause();
    GTREES_CU(cuStreamBeginCaptureToGraph, stream, graph, nullptr, nullptr, 0,
              CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  }
  // XLA refuses an empty graph.
  GTREES_CU(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(result->untyped_data()), 0, 1, stream);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  end_pause();
  return ffi::Error::Internal(error.what());
}

ffi::Error before(ffi::RemainingRets /*link*/) try {
  if (next_interlude()) begin_pause();
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

ffi::Error after(ffi::RemainingArgs /*link*/, ffi::RemainingRets /*result*/) {
  end_pause();
  return ffi::Error::Success();
}

}  // namespace

void set_interlude(std::function<void()> function) {
  end_pause();  // A run that failed may have left one.
  next_interlude() = std::move(function);
}

XLA_FFI_Handler* interlude_handler() {
  XLA_FFI_DEFINE_HANDLER(
      kInterlude, interlude,
      ffi::Ffi::Bind().Ctx<ffi::PlatformStream<CUstream>>().RemainingArgs().Ret<ffi::AnyBuffer>(),
      {ffi::Traits::kCmdBufferCompatible});
  return kInterlude;
}

Stages before_interlude_handlers() {
  XLA_FFI_DEFINE_HANDLER(kInitialize, before, ffi::Ffi::BindInitialize().RemainingRets());
  XLA_FFI_DEFINE_HANDLER(kExecute, before, ffi::Ffi::Bind().RemainingRets());
  return {kInitialize, kExecute};
}

Stages after_interlude_handlers() {
  XLA_FFI_DEFINE_HANDLER(kInitialize, after,
                         ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets());
  XLA_FFI_DEFINE_HANDLER(kExecute, after, ffi::Ffi::Bind().RemainingArgs().RemainingRets());
  return {kInitialize, kExecute};
}

}  // namespace gtrees::cuda
