// When cuFFT makes a plan, it copies the address of a table to the GPU on CUDA's default stream,
// and does not wait. XLA launches the plan's kernel at once, on a stream that does not wait for
// that one. On a GPU that another process shares, the kernel may run first, and read a bad address.
#pragma once

#include "cuda/driver.h"

namespace gtrees::cuda {

// While any exists, a context's copies from the host return only when they have arrived.
class CompleteCopies {
 public:
  explicit CompleteCopies(CUcontext context);
  CompleteCopies(const CompleteCopies&) = delete;
  CompleteCopies& operator=(const CompleteCopies&) = delete;
  ~CompleteCopies();

 private:
  CUcontext context_;
};

}  // namespace gtrees::cuda
