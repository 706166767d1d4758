// The CUDA driver, loaded on first use. Nothing links against it.
#pragma once

#include <cuda.h>

#include <memory>
#include <type_traits>

namespace gtrees::cuda {

#define GTREES_DRIVER_FUNCTIONS(X)   \
  X(cuCtxGetCurrent)                 \
  X(cuCtxGetDevice)                  \
  X(cuCtxGetFlags)                   \
  X(cuCtxSetCurrent)                 \
  X(cuCtxSetFlags)                   \
  X(cuDeviceCanAccessPeer)           \
  X(cuDeviceGet)                     \
  X(cuDeviceGetAttribute)            \
  X(cuDeviceGetCount)                \
  X(cuDeviceTotalMem)                \
  X(cuDriverGetVersion)              \
  X(cuEventCreate)                   \
  X(cuEventDestroy)                  \
  X(cuEventQuery)                    \
  X(cuEventRecord)                   \
  X(cuEventSynchronize)              \
  X(cuFuncGetAttribute)              \
  X(cuFuncGetName)                   \
  X(cuFuncGetParamInfo)              \
  X(cuFuncSetAttribute)              \
  X(cuGetErrorName)                  \
  X(cuGraphAddDependencies_v2)       \
  X(cuGraphAddKernelNode)            \
  X(cuGraphAddMemcpyNode)            \
  X(cuGraphAddMemsetNode)            \
  X(cuGraphAddNode_v2)               \
  X(cuGraphChildGraphNodeGetGraph)   \
  X(cuGraphConditionalHandleCreate)  \
  X(cuGraphCreate)                   \
  X(cuGraphDestroy)                  \
  X(cuGraphExecDestroy)              \
  X(cuGraphExecKernelNodeSetParams)  \
  X(cuGraphExecMemcpyNodeSetParams)  \
  X(cuGraphExecMemsetNodeSetParams)  \
  X(cuGraphGetEdges_v2)              \
  X(cuGraphGetNodes)                 \
  X(cuGraphInstantiateWithFlags)     \
  X(cuGraphKernelNodeCopyAttributes) \
  X(cuGraphKernelNodeGetParams)      \
  X(cuGraphKernelNodeSetParams)      \
  X(cuGraphLaunch)                   \
  X(cuGraphMemAllocNodeGetParams)    \
  X(cuGraphMemcpyNodeGetParams)      \
  X(cuGraphMemcpyNodeSetParams)      \
  X(cuGraphMemsetNodeGetParams)      \
  X(cuGraphMemsetNodeSetParams)      \
  X(cuGraphNodeGetType)              \
  X(cuKernelGetName)                 \
  X(cuKernelGetParamInfo)            \
  X(cuLaunchKernel)                  \
  X(cuMemAddressFree)                \
  X(cuMemAddressReserve)             \
  X(cuMemCreate)                     \
  X(cuMemFreeHost)                   \
  X(cuMemGetAddressRange)            \
  X(cuMemGetInfo)                    \
  X(cuMemHostAlloc)                  \
  X(cuMemMap)                        \
  X(cuMemRelease)                    \
  X(cuMemSetAccess)                  \
  X(cuMemUnmap)                      \
  X(cuMemcpy2DAsync)                 \
  X(cuMemcpyDtoDAsync)               \
  X(cuMemcpyDtoHAsync)               \
  X(cuMemcpyHtoDAsync)               \
  X(cuMemsetD8Async)                 \
  X(cuModuleGetFunction)             \
  X(cuModuleLoadData)                \
  X(cuModuleUnload)                  \
  X(cuPointerGetAttribute)           \
  X(cuStreamBeginCapture)            \
  X(cuStreamBeginCaptureToGraph)     \
  X(cuStreamCreate)                  \
  X(cuStreamDestroy)                 \
  X(cuStreamEndCapture)              \
  X(cuStreamGetCtx)                  \
  X(cuStreamIsCapturing)             \
  X(cuStreamQuery)                   \
  X(cuStreamSynchronize)             \
  X(cuStreamWaitEvent)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define GTREES_DECLARE(name) decltype(&::name) name;
  GTREES_DRIVER_FUNCTIONS(GTREES_DECLARE)
#undef GTREES_DECLARE
};

// Throws if there is no driver, or one older than CUDA 12.4.
const Driver& driver();

// Throws OutOfMemory or std::runtime_error, naming the function.
[[noreturn]] void fail(CUresult result, const char* function);

inline void check(CUresult result, const char* function) {
  if (result != CUDA_SUCCESS) fail(result, function);
}

#define GTREES_CU(function, ...) \
  ::gtrees::cuda::check(::gtrees::cuda::driver().function(__VA_ARGS__), #function)

// Whoever has a context or a handle has loaded the driver, so driver() does not throw below.
// NOLINTBEGIN(bugprone-exception-escape)

// Makes a context current, and puts back the one that another library may have chosen.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept {
    driver().cuCtxGetCurrent(&previous_);
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      driver().cuCtxSetCurrent(context);
    }
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != nullptr) driver().cuCtxSetCurrent(previous_);
  }

 private:
  CUcontext previous_ = nullptr;
};

template <auto kDestroy>
struct Destroy {
  template <typename Handle>
  void operator()(Handle handle) const noexcept {
    (driver().*kDestroy)(handle);
  }
};

// NOLINTEND(bugprone-exception-escape)

using Event = std::unique_ptr<CUevent_st, Destroy<&Driver::cuEventDestroy>>;
using Graph = std::unique_ptr<CUgraph_st, Destroy<&Driver::cuGraphDestroy>>;
using GraphExec = std::unique_ptr<CUgraphExec_st, Destroy<&Driver::cuGraphExecDestroy>>;
using OwnStream = std::unique_ptr<CUstream_st, Destroy<&Driver::cuStreamDestroy>>;
using Pinned = std::unique_ptr<std::byte, Destroy<&Driver::cuMemFreeHost>>;

}  // namespace gtrees::cuda
