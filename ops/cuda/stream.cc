#include "cuda/stream.h"

#include <cstring>

#include "core/allocator.h"
#include "core/scalars.h"

namespace gtrees::cuda {
namespace {

constexpr size_t kStagingSize = 2 * kMiB;
// Larger downloads go through the driver's own staging.
constexpr size_t kDownloadSize = size_t{64} << 10;

Pinned allocate_pinned(size_t size) {
  void* memory = nullptr;
  GTREES_CU(cuMemHostAlloc, &memory, size, 0);
  return Pinned(static_cast<std::byte*>(memory));
}

// Returns 0 on a full GPU, where scalars are staged like other host data.
Address map_for_scalars(Memory& memory) {
  static_assert(Scalars::kBytes <= kPageUnit);
  const Address address = memory.reserve(kPageUnit);
  try {
    memory.map(address, kPageUnit);
    return address;
  } catch (const OutOfMemory&) {
    memory.unreserve(address, kPageUnit);
    return 0;
  }
}

bool is_done(CUresult result, const char* function) {
  if (result != CUDA_ERROR_NOT_READY) check(result, function);
  return result == CUDA_SUCCESS;
}

class EventFence final : public Fence {
 public:
  explicit EventFence(CUstream stream) {
    CUevent event = nullptr;
    GTREES_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
    event_.reset(event);
    GTREES_CU(cuEventRecord, event, stream);
  }

  bool passed() override { return is_done(driver().cuEventQuery(event_.get()), "cuEventQuery"); }
  void wait() override { GTREES_CU(cuEventSynchronize, event_.get()); }
  void hold_back(CUstream other) { GTREES_CU(cuStreamWaitEvent, other, event_.get(), 0); }

 private:
  Event event_;
};

}  // namespace

CUcontext context_of(CUstream stream) {
  CUcontext context = nullptr;
  GTREES_CU(cuStreamGetCtx, stream, &context);
  return context;
}

Stream::Stream(CUstream stream, Memory& memory, Address xla_address)
    : stream_(stream), context_(context_of(stream)), memory_(memory) {
  const ContextScope scope(context_);
  if (const auto region = allocation_at(xla_address)) xla_region_ = region->extent;
  CUstream side_stream = nullptr;
  GTREES_CU(cuStreamCreate, &side_stream, CU_STREAM_NON_BLOCKING);
  side_stream_.reset(side_stream);
  // Pinning takes milliseconds, which no later call should have to pay.
  for (Staging& staging : ring_) staging.memory = allocate_pinned(kStagingSize);
  download_buffers_.push_back(allocate_pinned(kDownloadSize));
  scalars_ = map_for_scalars(memory);
}

void Stream::copy(Address to, Address from, size_t nbytes) {
  const ContextScope scope(context_);
  if (nbytes != 0) GTREES_CU(cuMemcpyDtoDAsync, to, from, nbytes, stream_);
}

void Stream::copy_rows(Address to, Address from, const Rows& rows) {
  if (rows.count > 1 && rows.width != 0) {
    const CUDA_MEMCPY2D description{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                                    .srcDevice = from,
                                    .srcPitch = rows.from_pitch,
                                    .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                    .dstDevice = to,
                                    .dstPitch = rows.to_pitch,
                                    .WidthInBytes = rows.width,
                                    .Height = rows.count};
    const ContextScope scope(context_);
    const CUresult result = driver().cuMemcpy2DAsync(&description, stream_);
    // The driver refuses some pitches, such as those of 2 GiB and more.
    if (result != CUDA_ERROR_INVALID_VALUE) {
      check(result, "cuMemcpy2DAsync");
      return;
    }
  }
  Queue::copy_rows(to, from, rows);
}

void Stream::fill(Address to, uint8_t byte, size_t nbytes) {
  const ContextScope scope(context_);
  if (nbytes != 0) GTREES_CU(cuMemsetD8Async, to, byte, nbytes, stream_);
}

// Uploads to neighbouring blocks become one copy.
void Stream::upload(std::span<const Upload> uploads) {
  const ContextScope scope(context_);
  const std::scoped_lock lock(upload_mutex_);
  Upload pending{};
  const auto flush = [&] {
    if (pending.nbytes != 0) {
      GTREES_CU(cuMemcpyHtoDAsync, pending.to, pending.from, pending.nbytes, stream_);
    }
    pending = {};
  };
  for (const Upload& upload : uploads) {
    for (size_t done = 0; done < upload.nbytes;) {
      if (ring_used_ == kStagingSize) {
        flush();
        next_staging_buffer();
      }
      if (pending.to + block_size(pending.nbytes) != upload.to + done) flush();
      std::byte* staged = ring_[ring_index_].memory.get() + ring_used_;
      const size_t size = std::min(upload.nbytes - done, kStagingSize - ring_used_);
      std::memcpy(staged, static_cast<const std::byte*>(upload.from) + done, size);
      if (pending.nbytes == 0) pending = {upload.to + done, staged, 0};
      pending.nbytes = round_up(pending.nbytes, kBlockUnit) + size;
      ring_used_ += block_size(size);
      done += size;
    }
  }
  flush();
}

void Stream::next_staging_buffer() {
  ring_[ring_index_].copied = fence();
  const size_t next = (ring_index_ + 1) % ring_.size();
  if (ring_[next].copied) ring_[next].copied->wait();
  ring_index_ = next;
  ring_used_ = 0;
}

void Stream::download(void* to, Address from, size_t nbytes) {
  download_on(stream_, to, from, nbytes);
}

void Stream::download_finished(void* to, Address from, size_t nbytes) {
  download_on(side_stream_.get(), to, from, nbytes);
}

void Stream::download_on(CUstream stream, void* to, Address from, size_t nbytes) {
  if (nbytes == 0) return;
  const ContextScope scope(context_);
  Pinned pinned = nbytes <= kDownloadSize ? borrow_download_buffer() : nullptr;
  GTREES_CU(cuMemcpyDtoHAsync, pinned ? pinned.get() : to, from, nbytes, stream);
  GTREES_CU(cuStreamSynchronize, stream);
  if (!pinned) return;
  std::memcpy(to, pinned.get(), nbytes);
  const std::scoped_lock lock(download_mutex_);
  download_buffers_.push_back(std::move(pinned));
}

Pinned Stream::borrow_download_buffer() {
  const std::scoped_lock lock(download_mutex_);
  if (download_buffers_.empty()) return allocate_pinned(kDownloadSize);
  Pinned buffer = std::move(download_buffers_.back());
  download_buffers_.pop_back();
  return buffer;
}

std::unique_ptr<Fence> Stream::fence() {
  const ContextScope scope(context_);
  return std::make_unique<EventFence>(stream_);
}

bool Stream::idle() {
  const ContextScope scope(context_);
  return is_done(driver().cuStreamQuery(stream_), "cuStreamQuery");
}

void Stream::wait() {
  const ContextScope scope(context_);
  GTREES_CU(cuStreamSynchronize, stream_);
}

void Stream::hold_back(uintptr_t other) {
  const ContextScope scope(context_);
  EventFence(stream_).hold_back(reinterpret_cast<CUstream>(other));
}

bool Stream::orders_reuse_of(Address address) const {
  return xla_region_.contains(address) || memory_.owns(address);
}

}  // namespace gtrees::cuda
