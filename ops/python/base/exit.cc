#include "python/base/exit.h"

#include <chrono>
#include <thread>

namespace gtrees::python {
namespace {

using namespace std::chrono_literals;

// A later exit handler may be waiting for a thread that is held back, so that cannot last.
constexpr auto kLongestHold = 2s;
constexpr auto kLongestWait = 3s;

// Guarded by the GIL.
int threads_inside = 0;
std::thread::id exiting_thread;

thread_local int depth = 0;

void hold_back() {
  PyThreadState* state = PyEval_SaveThread();
  std::this_thread::sleep_for(kLongestHold);
  while (Py_IsInitialized() == 0) std::this_thread::sleep_for(1h);
  PyEval_RestoreThread(state);
  exiting_thread = {};
}

bool hold_back_other_threads() {
  const bool was_any_inside = threads_inside > 0;
  exiting_thread = std::this_thread::get_id();
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (threads_inside > 0 && std::chrono::steady_clock::now() < deadline) {
    const nb::gil_scoped_release release;
    std::this_thread::sleep_for(1ms);
  }
  return was_any_inside;
}

}  // namespace

ExitGuard::ExitGuard() {
  if (depth++ > 0) return;
  if (exiting_thread != std::thread::id() && exiting_thread != std::this_thread::get_id()) {
    hold_back();
  }
  ++threads_inside;
}

ExitGuard::~ExitGuard() {
  if (--depth == 0) --threads_inside;
}

int ExitGuard::nesting() { return depth; }

void bind_exit(nb::module_& module) {
  module.def("is_inside_call", [] { return depth > 0; });
  module.def("hold_back_other_threads", &hold_back_other_threads,
             "Returns whether any of them was in the middle of a call.");
}

}  // namespace gtrees::python
