// Catches the work of one run of an XLA executable in a CUDA graph, without running it.
//
// The executable ends in the marker, an FFI call that takes all results. XLA initializes every
// call before it runs any, so the marker's initialize stage can begin the capture, and its execute
// stage end it. Python's other threads are paused in between; see pause.h.
#pragma once

#include <exception>
#include <vector>

#include "core/relocation.h"
#include "cuda/driver.h"
#include "cuda/operation.h"
#include "xla/ffi/api/c_api.h"

namespace gtrees::cuda {

class Capture {
 public:
  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  ~Capture() { disarm(); }

  // The next marker to run fills this capture. Only one may be armed at a time.
  void arm();
  // The same, but the run is not captured: its kernels really run.
  void arm_for_rehearsal();
  // Ends a capture that a failed run left open.
  void disarm() noexcept;
  // Disarms it unless the marker has begun to capture, and returns whether it did. The run then
  // fails before it has queued anything.
  bool cancel();
  // Tells where the run's inputs and real results were. Throws what went wrong in the marker.
  void finish(std::vector<Extent> slots);

  static XLA_FFI_Handler* begin_handler();
  static XLA_FFI_Handler* end_handler();
  // An FFI call that leaves a Mark in the capture. Its first operand is the flag, and its result
  // is the link; see Decision.
  static XLA_FFI_Handler* mark_handler();

  CUfunction decision_kernel = nullptr;  // Set it before a run that has marks.
  Graph graph;
  std::vector<Operation> operations;
  // Its last arguments belong to no operation: they are the addresses of the marker's operands.
  Observation observation;

 private:
  struct Handlers;

  void read(const std::vector<Address>& operands);

  CUstream capturing_ = nullptr;
  bool is_rehearsal_ = false;
  std::exception_ptr error_;
};

// An FFI call that returns the stream on which XLA runs it, as a u32[2].
XLA_FFI_Handler* reveal_stream_handler();

}  // namespace gtrees::cuda
