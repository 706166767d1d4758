// A GPU's queue: the compute stream of JAX's own client.
//
// XLA frees a buffer as soon as its last use is queued on that stream, so work on any other could
// overwrite what JAX still reads, or read what JAX has overwritten.
#pragma once

#include <array>
#include <mutex>
#include <vector>

#include "core/backend.h"
#include "cuda/driver.h"
#include "cuda/memory.h"

namespace gtrees::cuda {

CUcontext context_of(CUstream stream);

class Stream final : public Queue {
 public:
  // `xla_address` lies in the region of XLA's stream-ordered allocator, or is 0.
  Stream(CUstream stream, Memory& memory, Address xla_address);

  CUcontext context() const { return context_; }
  CUstream handle() const { return stream_; }

  bool is_inline() const override { return false; }
  void copy(Address to, Address from, size_t nbytes) override;
  void copy_rows(Address to, Address from, const Rows& rows) override;
  void fill(Address to, uint8_t byte, size_t nbytes) override;
  void upload(std::span<const Upload> uploads) override;
  void download(void* to, Address from, size_t nbytes) override;
  void download_finished(void* to, Address from, size_t nbytes) override;
  Address memory_for_scalars() const override { return scalars_; }
  std::unique_ptr<Fence> fence() override;
  bool idle() override;
  void wait() override;
  bool orders_reuse_of(Address address) const override;
  uintptr_t stream() const override { return reinterpret_cast<uintptr_t>(stream_); }
  void hold_back(uintptr_t other) override;

 private:
  // Host data goes through a ring of pinned buffers, each reused only after its copies have ended.
  struct Staging {
    Pinned memory;
    std::unique_ptr<Fence> copied;
  };

  void next_staging_buffer();
  void download_on(CUstream stream, void* to, Address from, size_t nbytes);
  Pinned borrow_download_buffer();

  CUstream stream_;
  CUcontext context_;
  const Memory& memory_;
  Extent xla_region_;
  // Only copies finished values to the host. It never waits for an event, so no read holds up
  // another for longer than its copy takes.
  OwnStream side_stream_;
  Address scalars_ = 0;  // Like the device, it lasts until the process ends.

  std::mutex upload_mutex_;  // Guards the ring and the place in it.
  std::array<Staging, 4> ring_;
  size_t ring_index_ = 0;
  size_t ring_used_ = 0;

  std::mutex download_mutex_;
  std::vector<Pinned> download_buffers_;  // Guarded by download_mutex_.
};

}  // namespace gtrees::cuda
