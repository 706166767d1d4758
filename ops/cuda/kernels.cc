#include "cuda/kernels.h"

#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace gtrees::cuda {
namespace {

namespace ffi = xla::ffi;

using Module = std::unique_ptr<CUmod_st, Destroy<&Driver::cuModuleUnload>>;

struct Kernel {
  CUfunction function = nullptr;
  KernelShape shape;
};

class Kernels {
 public:
  // It is never destroyed, as XLA's threads may outlive the process's destructors.
  static Kernels& all() {
    static auto* kernels = new Kernels;
    return *kernels;
  }

  void add(int64_t key, Kernel kernel) {
    const std::scoped_lock lock(mutex_);
    by_key_.emplace(key, kernel);
  }

  Kernel find(int64_t key) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) throw std::runtime_error("gtrees: a kernel has not been loaded");
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<int64_t, Kernel> by_key_;  // Guarded by mutex_.
};

ffi::Error launch(CUstream stream, int64_t key, ffi::RemainingArgs operands,
                  ffi::RemainingRets results) try {
  std::vector<void*> addresses;
  addresses.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto buffer = operands.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return buffer.error();
    addresses.push_back(buffer->size_bytes() == 0 ? nullptr : buffer->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto buffer = results.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return buffer.error();
    addresses.push_back((*buffer)->size_bytes() == 0 ? nullptr : (*buffer)->untyped_data());
  }
  std::vector<void*> parameters;
  parameters.reserve(addresses.size());
  for (void*& address : addresses) parameters.push_back(static_cast<void*>(&address));
  const Kernel kernel = Kernels::all().find(key);
  const KernelShape& shape = kernel.shape;
  GTREES_CU(cuLaunchKernel, kernel.function, shape.blocks, 1, 1, shape.threads, 1, 1,
            shape.shared_bytes, stream, parameters.data(), nullptr);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

}  // namespace

Card card_of(CUcontext context) {
  const ContextScope scope(context);
  CUdevice device = 0;
  GTREES_CU(cuCtxGetDevice, &device);
  const auto get = [&](CUdevice_attribute attribute) {
    int value = 0;
    GTREES_CU(cuDeviceGetAttribute, &value, attribute, device);
    return value;
  };
  int version = 0;
  GTREES_CU(cuDriverGetVersion, &version);
  return {.architecture = (10 * get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
                          get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .processors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .shared_bytes = get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
          .driver = version / 1000};
}

void load_kernel(CUcontext context, int64_t key, const void* code, const std::string& name,
                 KernelShape shape, int most_local_bytes) {
  const ContextScope scope(context);
  CUmodule loaded = nullptr;
  GTREES_CU(cuModuleLoadData, &loaded, code);
  Module module(loaded);
  CUfunction function = nullptr;
  GTREES_CU(cuModuleGetFunction, &function, loaded, name.c_str());
  int local_bytes = 0;
  GTREES_CU(cuFuncGetAttribute, &local_bytes, CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, function);
  if (local_bytes > most_local_bytes) {
    throw std::runtime_error("each thread would need " + std::to_string(local_bytes) +
                             " bytes beside its registers");
  }
  GTREES_CU(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            static_cast<int>(shape.shared_bytes));
  Kernels::all().add(key, {function, shape});
  static_cast<void>(module.release());  // NOLINT(bugprone-unused-return-value)
}

XLA_FFI_Handler* kernel_handler() {
  XLA_FFI_DEFINE_HANDLER(kLaunch, launch,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::PlatformStream<CUstream>>()
                             .Attr<int64_t>("key")
                             .RemainingArgs()
                             .RemainingRets());
  return kLaunch;
}

}  // namespace gtrees::cuda
