#include "tests/late_backend.h"

#include <numeric>

#include "core/hash.h"
#include "tests/check.h"

namespace gtrees::test {
namespace {

std::atomic<uint64_t> next_kernel_id = 1;

class LateFence final : public Fence {
 public:
  explicit LateFence(LateQueue& queue) : queue_(queue), position_(queue.pushed()) {}
  bool passed() override { return queue_.has_run(position_); }
  void wait() override { queue_.run_until(position_); }

 private:
  LateQueue& queue_;
  size_t position_;
};

}  // namespace

Address ShadowMemory::reserve(size_t size) {
  const std::scoped_lock lock(mutex_);
  reservations_[next_address_] = {size, 0};
  return std::exchange(next_address_, next_address_ + size);
}

void ShadowMemory::map(Address address, size_t size) {
  const std::scoped_lock lock(mutex_);
  if (pages_until_refusal_ >= 0 && pages_until_refusal_-- == 0) throw OutOfMemory("refused");
  const auto owner = first_overlap(reservations_, address);
  const auto next = first_overlap(pages_, address);
  if (address % kPageUnit != 0 || size % kPageUnit != 0 || owner == reservations_.end() ||
      address < owner->first || address + size > owner->first + owner->second.size ||
      (next != pages_.end() && next->first < address + size)) {
    report("mapped a page that is misaligned, unreserved or mapped already");
  }
  pages_[address] = {size, next_page_id_++};
  mapped_ += size;
}

void ShadowMemory::unmap(Address address, size_t size) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto page = pages_.extract(address);
  if (page.empty() || page.mapped().size != size) report("unmapped what was not mapped");
  mapped_ -= size;
  erase_values(address, size);
}

void ShadowMemory::unreserve(Address address, size_t size) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto range = reservations_.extract(address);
  if (range.empty() || range.mapped().size != size) report("unreserved what was not reserved");
}

void ShadowMemory::write(Address address, size_t nbytes, Tag tag) {
  const std::scoped_lock lock(mutex_);
  require_mapped(address, block_size(nbytes));
  erase_values(address, block_size(nbytes));
  if (tag != kGarbage) values_[address] = {block_size(nbytes), tag};
}

Tag ShadowMemory::read(Address address, size_t nbytes) {
  const std::scoped_lock lock(mutex_);
  const auto value = values_.find(address);
  if (value == values_.end() || value->second.size != block_size(nbytes)) return kGarbage;
  return value->second.content;
}

uint64_t ShadowMemory::page_id(Address address) {
  const std::scoped_lock lock(mutex_);
  const auto page = first_overlap(pages_, address);
  return page == pages_.end() || page->first > address ? 0 : page->second.content;
}

size_t ShadowMemory::reservation_count() {
  const std::scoped_lock lock(mutex_);
  return reservations_.size();
}

void ShadowMemory::refuse_page_after(int count) {
  const std::scoped_lock lock(mutex_);
  pages_until_refusal_ = count;
}

void ShadowMemory::report(const std::string& fault) {
  const std::scoped_lock lock(mutex_);
  if (first_fault_.empty()) first_fault_ = fault;
}

void ShadowMemory::verify() {
  const std::scoped_lock lock(mutex_);
  if (!first_fault_.empty()) throw Failure{first_fault_};
}

// The first range that ends after the address.
ShadowMemory::Ranges::iterator ShadowMemory::first_overlap(Ranges& ranges, Address address) {
  const auto next = ranges.upper_bound(address);
  if (next == ranges.begin()) return next;
  const auto previous = std::prev(next);
  return previous->first + previous->second.size > address ? previous : next;
}

void ShadowMemory::erase_values(Address address, size_t size) {
  auto value = first_overlap(values_, address);
  while (value != values_.end() && value->first < address + size) value = values_.erase(value);
}

void ShadowMemory::require_mapped(Address address, size_t size) {
  Address covered = address;
  for (auto page = first_overlap(pages_, address); page != pages_.end(); ++page) {
    if (page->first > covered) break;
    covered = page->first + page->second.size;
    if (covered >= address + size) return;
  }
  report(text("wrote ", size, " bytes to unmapped memory"));
}

LateQueue::LateQueue(ShadowMemory& memory, uint64_t seed)
    : memory_(memory),
      scalars_(memory.reserve(round_up(Scalars::kBytes, kPageUnit))),
      random_(seed) {
  memory.map(scalars_, round_up(Scalars::kBytes, kPageUnit));
}

void LateQueue::push(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  pending_.push_back(std::move(work));
  if (!is_stalled_ && random_() % 64 == 0) run_until(finished_ + (random_() % pending_.size()));
}

size_t LateQueue::pushed() {
  const std::scoped_lock lock(mutex_);
  return finished_ + pending_.size();
}

void LateQueue::run_until(size_t count) {
  const std::scoped_lock lock(mutex_);
  for (; finished_ < count; ++finished_) {
    pending_.front()();
    pending_.pop_front();
  }
}

bool LateQueue::has_run(size_t count) {
  const std::scoped_lock lock(mutex_);
  return finished_ >= count;
}

void LateQueue::copy(Address to, Address from, size_t nbytes) {
  push([=, this] {
    memory_.write(to, nbytes, kGarbage);
    memory_.write(to, nbytes, memory_.read(from, nbytes));
  });
}

void LateQueue::fill(Address to, uint8_t /*byte*/, size_t nbytes) {
  push([=, this] { memory_.write(to, nbytes, kGarbage); });
}

void LateQueue::upload(std::span<const Upload> uploads) {
  for (const Upload& upload : uploads) {
    const Tag tag = *static_cast<const Tag*>(upload.from);
    push([=, this] { memory_.write(upload.to, upload.nbytes, tag); });
  }
  ++upload_count_;
  if (spoils_upload_.exchange(false)) throw std::runtime_error("the driver failed");
}

void LateQueue::download(void* to, Address from, size_t nbytes) {
  wait();
  *static_cast<Tag*>(to) = memory_.read(from, nbytes);
}

void LateQueue::download_finished(void* to, Address from, size_t nbytes) {
  *static_cast<Tag*>(to) = memory_.read(from, nbytes);
}

std::unique_ptr<Fence> LateQueue::fence() {
  if (refuses_fences_) throw std::runtime_error("the driver failed");
  ++fence_count_;
  return std::make_unique<LateFence>(*this);
}

// Like a driver's graph, it is tied to the pages that were behind its addresses.
class Kernel::Bound final : public Recording {
 public:
  Bound(Kernel& kernel, std::span<const Address> addresses)
      : kernel_(kernel), addresses_(addresses.size()), pages_(addresses.size()) {
    for (size_t i = 0; i < addresses.size(); ++i) point(i, addresses[i]);
  }

  // Trusts `before`, as a real one does, and fails when the damage is done.
  void repoint(std::span<const Address> before, std::span<const Address> after) override {
    for (size_t i = 0; i < after.size(); ++i) {
      if (before[i] != after[i]) point(i, after[i]);
    }
    kernel_.throw_if_failing();
  }

  void launch() override {
    kernel_.throw_if_failing();
    for (size_t i = 0; i < addresses_.size(); ++i) {
      if (pages_[i] == kernel_.memory_.page_id(addresses_[i])) continue;
      kernel_.memory_.report("launched a recording whose pages have been unmapped");
    }
    kernel_.queue_.push(
        [kernel = kernel_.shared_from_this(), addresses = addresses_] { kernel->run(addresses); });
  }

 private:
  void point(size_t slot, Address address) {
    addresses_[slot] = address;
    pages_[slot] = kernel_.memory_.page_id(address);
  }

  Kernel& kernel_;
  std::vector<Address> addresses_;
  std::vector<uint64_t> pages_;
};

Kernel::Kernel(ShadowMemory& memory, LateQueue& queue, Slots slots)
    : memory_(memory), queue_(queue), slots_(std::move(slots)), id_(next_kernel_id++) {}

std::unique_ptr<Recording> Kernel::record(std::span<const Address> addresses) {
  throw_if_failing();
  return std::make_unique<Bound>(*this, addresses);
}

std::vector<Tag> Kernel::compute(const std::vector<Tag>& inputs) const {
  const Tag all = std::accumulate(inputs.begin(), inputs.end(), hash_combine(0, id_), hash_combine);
  std::vector<Tag> outputs(slots_.output_sizes.size());
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i] = hash_combine(all, i);
  return outputs;
}

void Kernel::throw_if_failing() {
  if (fails_.exchange(false)) throw std::runtime_error("the driver failed");
}

// As XLA may, it uses its outputs and scratch for temporaries before it has read its inputs.
void Kernel::run(const std::vector<Address>& addresses) const {
  const std::span<const Address> outputs = std::span(addresses).subspan(slots_.input_sizes.size());
  const auto use_scratch = [&] {
    if (slots_.scratch_size != 0) memory_.write(addresses.back(), slots_.scratch_size, kGarbage);
  };
  use_scratch();
  for (size_t i = 0; i < slots_.output_sizes.size(); ++i) {
    if (slots_.aliases[i] == kNoInput) {
      memory_.write(outputs[i], slots_.output_sizes[i], kGarbage);
    } else if (addresses[slots_.aliases[i]] != outputs[i]) {
      memory_.report("an output is not where the input that it replaces is");
    }
  }
  std::vector<Tag> inputs(slots_.input_sizes.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = memory_.read(addresses[i], slots_.input_sizes[i]);
    if (inputs[i] == kGarbage) memory_.report(text("input ", i, " of a launch was overwritten"));
  }
  const std::vector<Tag> results = compute(inputs);
  for (size_t i = 0; i < results.size(); ++i) {
    memory_.write(outputs[i], slots_.output_sizes[i], results[i]);
  }
  use_scratch();
}

}  // namespace gtrees::test
