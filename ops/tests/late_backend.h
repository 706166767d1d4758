// A back end that works in place and runs late, as a GPU does.
//
// Its memory holds no bytes. A value is a tag that covers a range, and a write that touches any
// part of the range destroys it. So sizes cost nothing, and every overlap shows.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <vector>

#include "core/backend.h"
#include "core/runtime.h"

namespace gtrees::test {

using Tag = uint64_t;
inline constexpr Tag kGarbage = 0;

// Thread-safe.
class ShadowMemory final : public MemorySource {
 public:
  static constexpr size_t kCapacity = size_t{1} << 40;

  size_t capacity() const override { return kCapacity; }
  size_t available() const override { return ceiling_ - std::min<size_t>(ceiling_, mapped_); }
  Address reserve(size_t size) override;
  void map(Address address, size_t size) override;
  void unmap(Address address, size_t size) noexcept override;
  void unreserve(Address address, size_t size) noexcept override;

  // Both cover whole blocks.
  void write(Address address, size_t nbytes, Tag tag);
  Tag read(Address address, size_t nbytes);
  // Tells apart the pages that have been behind one address. 0 if there is none.
  uint64_t page_id(Address address);

  size_t mapped_bytes() const { return mapped_; }
  size_t reservation_count();
  // Only this much more is available, until pages are unmapped.
  void set_room(size_t nbytes) { ceiling_ = mapped_ + nbytes; }
  // Lets `count` more pages be mapped, and refuses the next one.
  void refuse_page_after(int count);

  // Late work has no caller to throw to, so the first fault is kept.
  void report(const std::string& fault);
  // Fails the test if there has been one.
  void verify();

 private:
  struct Range {
    size_t size;
    uint64_t content;
  };
  using Ranges = std::map<Address, Range>;

  static Ranges::iterator first_overlap(Ranges& ranges, Address address);
  void erase_values(Address address, size_t size);
  void require_mapped(Address address, size_t size);

  std::atomic<size_t> mapped_ = 0;
  size_t ceiling_ = SIZE_MAX;
  std::recursive_mutex mutex_;  // Guards all below.
  Address next_address_ = Address{1} << 40;
  uint64_t next_page_id_ = 1;
  int pages_until_refusal_ = -1;
  Ranges reservations_;
  Ranges pages_;
  Ranges values_;
  std::string first_fault_;
};

// Runs its work in order, at random later times. In host memory a value is just its tag.
class LateQueue final : public Queue {
 public:
  LateQueue(ShadowMemory& memory, uint64_t seed);

  void push(std::function<void()> work);
  size_t pushed();
  void run_until(size_t count);

  bool is_inline() const override { return false; }
  void copy(Address to, Address from, size_t nbytes) override;
  void fill(Address to, uint8_t byte, size_t nbytes) override;
  void upload(std::span<const Upload> uploads) override;
  void download(void* to, Address from, size_t nbytes) override;
  void download_finished(void* to, Address from, size_t nbytes) override;
  Address memory_for_scalars() const override { return scalars_; }
  std::unique_ptr<Fence> fence() override;
  bool idle() override { return has_run(pushed()); }
  void wait() override { run_until(pushed()); }
  bool orders_reuse_of(Address /*address*/) const override { return true; }
  uintptr_t stream() const override { return 0; }

  bool has_run(size_t count);
  // From now on work runs only when somebody waits for it.
  void stall() { is_stalled_ = true; }
  size_t fence_count() const { return fence_count_; }
  size_t upload_count() const { return upload_count_; }
  // Makes the next upload throw std::runtime_error once it has been queued.
  void spoil_upload() { spoils_upload_ = true; }
  void refuse_fences() { refuses_fences_ = true; }

 private:
  ShadowMemory& memory_;
  const Address scalars_;
  std::atomic<size_t> upload_count_ = 0;
  std::atomic<bool> spoils_upload_ = false;
  std::atomic<bool> is_stalled_ = false;
  std::atomic<bool> refuses_fences_ = false;
  std::atomic<size_t> fence_count_ = 0;
  std::recursive_mutex mutex_;  // Guards all below.
  std::mt19937_64 random_;
  std::deque<std::function<void()>> pending_;
  size_t finished_ = 0;
};

// Each output is a hash of all inputs, so one wrong read spoils everything after it.
class Kernel final : public Executable, public std::enable_shared_from_this<Kernel> {
 public:
  Kernel(ShadowMemory& memory, LateQueue& queue, Slots slots);

  std::unique_ptr<Recording> record(std::span<const Address> addresses) override;
  std::vector<Tag> compute(const std::vector<Tag>& inputs) const;
  // Makes the next attempt to record, repoint or launch throw std::runtime_error.
  void fail_once() { fails_ = true; }

 private:
  class Bound;

  void throw_if_failing();
  void run(const std::vector<Address>& addresses) const;

  ShadowMemory& memory_;
  LateQueue& queue_;
  const Slots slots_;
  const uint64_t id_;
  std::atomic<bool> fails_ = false;
};

}  // namespace gtrees::test
