// Loads the kernels that gtrees generates, and launches them for XLA.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/driver.h"
#include "xla/ffi/api/c_api.h"

namespace gtrees::cuda {

// What the generator must know of a GPU.
struct Card {
  int architecture = 0;  // The compute capability without its point, such as 90.
  int processors = 0;
  int shared_bytes = 0;  // The most that one block may ask for.
  int driver = 0;        // The major version of CUDA that the driver supports.
};

Card card_of(CUcontext context);

struct KernelShape {
  unsigned int blocks = 0;
  unsigned int threads = 0;
  unsigned int shared_bytes = 0;
};

// Makes the kernel known under `key` for the rest of the process, as a graph or an executable may
// launch it at any time. It must not be called during a capture. Throws if the code does not load,
// or if a thread would need more than `most_local_bytes` of memory.
void load_kernel(CUcontext context, int64_t key, const void* code, const std::string& name,
                 KernelShape shape, int most_local_bytes);

// An FFI call that launches the kernel of its attribute `key` on its operands and its results.
XLA_FFI_Handler* kernel_handler();

}  // namespace gtrees::cuda
