// The kernel that tells a loop or a branch in a CUDA graph whether to run its body.
#pragma once

#include <cstdint>

#include "core/memory_source.h"
#include "cuda/driver.h"

namespace gtrees::cuda {

// The kernel's parameters.
struct Decision {
  // In a graph, the handle of the loop or branch. In a capture, the Mark::Role.
  uint64_t handle;
  Address flag;  // Of one byte. The body runs unless that is zero.
  Address link;  // The kernel ignores it. It is the key of the Mark.
};

// The driver compiles it on first use, which must not be during a capture.
CUfunction decision_kernel(CUcontext context);

}  // namespace gtrees::cuda
