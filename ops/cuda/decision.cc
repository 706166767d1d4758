#include "cuda/decision.h"

#include <map>
#include <mutex>

namespace gtrees::cuda {
namespace {

// The driver supplies cudaGraphSetConditional, so no toolkit is needed to build or to run this.
constexpr const char* kSource = R"(
.version 8.3
.target sm_70
.address_size 64

.extern .func cudaGraphSetConditional(.param .b64 handle, .param .b32 value);

.visible .entry gtrees_decide(.param .u64 handle, .param .u64 flag, .param .u64 link) {
  .reg .b64 %handle, %flag;
  .reg .b32 %value;
  ld.param.u64 %handle, [handle];
  ld.param.u64 %flag, [flag];
  ld.u8 %value, [%flag];
  min.u32 %value, %value, 1;
  {
    .param .b64 first;
    .param .b32 second;
    st.param.b64 [first], %handle;
    st.param.b32 [second], %value;
    call.uni cudaGraphSetConditional, (first, second);
  }
  ret;
}
)";

}  // namespace

CUfunction decision_kernel(CUcontext context) {
  static std::mutex mutex;
  static std::map<CUcontext, CUfunction> kernels;
  const std::scoped_lock lock(mutex);
  CUfunction& kernel = kernels[context];
  if (kernel == nullptr) {
    const ContextScope scope(context);
    CUmodule module = nullptr;
    GTREES_CU(cuModuleLoadData, &module, kSource);
    GTREES_CU(cuModuleGetFunction, &kernel, module, "gtrees_decide");
  }
  return kernel;
}

}  // namespace gtrees::cuda
