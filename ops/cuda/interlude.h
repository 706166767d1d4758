// Runs a function in the middle of one of XLA's own captures, during which XLA puts its frees off.
// gtrees/_compile/cuda/frees.py says why, and has the program that makes these three FFI calls.
//
// Only XLA's belief that it is capturing matters. So CUDA's capture is ended for the interlude, and
// begun again afterwards. A pause covers the two short stretches that remain.
#pragma once

#include <functional>

#include "xla/ffi/api/c_api.h"

namespace gtrees::cuda {

// Sets what the next interlude runs. Call it while no run of the program is under way.
void set_interlude(std::function<void()> function);

// The call that XLA captures. Outside a capture it does nothing.
XLA_FFI_Handler* interlude_handler();

// The calls before it and after it, which begin and end the pause. XLA may capture as it
// initializes a program or as it executes it, so each has a handler for both stages.
struct Stages {
  XLA_FFI_Handler* initialize;
  XLA_FFI_Handler* execute;
};
Stages before_interlude_handlers();
Stages after_interlude_handlers();

}  // namespace gtrees::cuda
