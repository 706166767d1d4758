// Keeps Python's other threads from running while a stream captures.
//
// CUDA fails any thread's call to synchronize the GPU during a capture, and spoils the capture too.
// A library that Python drives cannot make that call while another thread has Python's lock. The
// capturing thread does not take that lock itself, as it may wait inside XLA or the driver for a
// thread that needs it. A thread of the pause's own does, and gives it back after a time limit.
#pragma once

#include <functional>

namespace gtrees::cuda {

// Calls its argument while it holds Python's lock.
using Locker = void (*)(const std::function<void()>&);
void set_locker(Locker locker);

// Returns when the other threads stand still, or have failed to within the time limit. The process
// has one pause, so each of these two does nothing if it is called twice in a row.
void begin_pause();
void end_pause() noexcept;

}  // namespace gtrees::cuda
