// What the runtime needs from a kind of device, besides its memory.
#pragma once

#include <memory>
#include <span>

#include "core/memory_source.h"

namespace gtrees {

struct Upload {
  Address to;
  const void* from;
  size_t nbytes;
};

// The first `width` bytes of each of `count` rows. A pitch is the distance from one row to the
// next.
struct Rows {
  size_t count;
  size_t width;
  size_t to_pitch;
  size_t from_pitch;
};

// A point in a queue.
class Fence {
 public:
  virtual ~Fence() = default;
  virtual bool passed() = 0;
  virtual void wait() = 0;
};

// One device's ordered work. Thread-safe.
class Queue {
 public:
  virtual ~Queue() = default;

  // An inline queue has no work pending, ever: its device shares the host's memory, and its
  // executables are run by the caller and read all inputs before they write any output.
  virtual bool is_inline() const = 0;

  virtual void copy(Address to, Address from, size_t nbytes) = 0;
  virtual void copy_rows(Address to, Address from, const Rows& rows) {
    for (size_t i = 0; rows.width != 0 && i < rows.count; ++i) {
      copy(to + i * rows.to_pitch, from + i * rows.from_pitch, rows.width);
    }
  }
  virtual void fill(Address to, uint8_t byte, size_t nbytes) = 0;
  // Each destination is a block's worth of bytes, padding included. The sources may change as
  // soon as this returns.
  virtual void upload(std::span<const Upload> uploads) = 0;
  // Waits for the data.
  virtual void download(void* to, Address from, size_t nbytes) = 0;
  // The same for memory that no queued work writes. It does not wait for that work.
  virtual void download_finished(void* to, Address from, size_t nbytes) {
    download(to, from, nbytes);
  }

  // Scalars::kBytes of memory that last as long as the queue, or 0.
  virtual Address memory_for_scalars() const { return 0; }

  virtual std::unique_ptr<Fence> fence() = 0;
  virtual bool idle() = 0;
  virtual void wait() = 0;

  // Whether memory at this address, once its owner frees it, is reused only after the work that
  // has been queued so far. Other memory must be kept alive until a fence has passed.
  virtual bool orders_reuse_of(Address address) const = 0;
  // The stream on which other libraries can order their work, or 0.
  virtual uintptr_t stream() const = 0;
  // Makes another library's stream wait for the work that has been queued so far.
  virtual void hold_back(uintptr_t /*other*/) { wait(); }
};

// A subgraph bound to addresses: one for each input, then each output, then the scratch.
class Recording {
 public:
  virtual ~Recording() = default;
  // Launches that are already queued keep the old addresses.
  virtual void repoint(std::span<const Address> before, std::span<const Address> after) = 0;
  // The same, where only the addresses of these slots can differ.
  virtual void repoint_among(std::span<const Address> before, std::span<const Address> after,
                             std::span<const size_t> /*slots*/) {
    repoint(before, after);
  }
  virtual void launch() = 0;
};

class Executable {
 public:
  virtual ~Executable() = default;
  virtual std::unique_ptr<Recording> record(std::span<const Address> addresses) = 0;
};

}  // namespace gtrees
