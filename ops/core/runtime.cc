#include "core/runtime.h"

#include <numeric>

#include "core/hash.h"

namespace gtrees {
namespace {

constexpr uint8_t kPoison = 0xff;  // NaN in every usual floating-point type.
constexpr size_t kMostMappedAhead = 32 * kMiB;
constexpr uint64_t kLaunchesBetweenReviews = 64;
// The fastest GPUs take about 100 microseconds to go through this much memory.
constexpr size_t kBytesOfLongLaunch = 256 * kMiB;

bool is_handed_on(const Slots& slots, const Call& call, size_t output) {
  const int alias = slots.aliases[output];
  return alias != kNoInput && call.inputs[alias].handed_on;
}

bool is_over_limit(const OutOfMemory& error) {
  return dynamic_cast<const OverLimit*>(&error) != nullptr;
}

// In a loop, a launch's results are alive while the next makes its own. Mapping pages for those
// at the first launch spares the second a stall. Large ones are not worth the memory.
std::vector<size_t> sizes_of_next_outputs(const Slots& slots) {
  std::vector<size_t> sizes;
  size_t total = 0;
  for (size_t i = 0; i < slots.output_sizes.size(); ++i) {
    if (slots.aliases[i] == kNoInput) total += sizes.emplace_back(slots.output_sizes[i]);
  }
  return total <= kMostMappedAhead ? sizes : std::vector<size_t>();
}

size_t total_bytes(const Slots& slots) {
  return std::reduce(slots.input_sizes.begin(), slots.input_sizes.end()) +
         std::reduce(slots.output_sizes.begin(), slots.output_sizes.end()) + slots.scratch_size;
}

// An input that has an address already is one that an output overwrites.
bool uploads_only_scalars(const Slots& slots, const Call& call) {
  size_t count = 0;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!call.inputs[i].on_host) continue;
    const size_t nbytes = slots.input_sizes[i];
    if (call.addresses[i] != 0 || nbytes == 0 || nbytes > Scalars::kLargest) return false;
    ++count;
  }
  return count <= Scalars::kPerRow;
}

// Host data is staged behind the subgraph's own scratch.
size_t staging_offset(const Slots& slots) { return round_up(slots.scratch_size, kBlockUnit); }

}  // namespace

Subgraph::Subgraph(Slots slots, std::shared_ptr<Executable> executable, size_t max_recordings)
    : slots_(std::move(slots)),
      is_long_(total_bytes(slots_) >= kBytesOfLongLaunch),
      producer_(slots_.output_sizes),
      recordings_(std::move(executable), max_recordings) {
  for (size_t i = 0; i < slots_.output_sizes.size(); ++i) {
    const int alias = slots_.aliases.at(i);
    if (alias != kNoInput && slots_.input_sizes.at(alias) != slots_.output_sizes[i]) {
      throw std::invalid_argument("an output and the input that it replaces differ in size");
    }
    origins_.push_back(std::make_shared<Origin>());
  }
}

void Subgraph::set_name(const std::string& function) {
  for (const auto& origin : origins_) origin->name = "a result of " + function;
}

Runtime::Runtime(MemorySource& source, Queue& queue)
    : source_(source), queue_(queue), timeline_(queue), scalars_(queue) {
  open_pool();
}

Outcome Runtime::launch(Subgraph& subgraph, Call& call) {
  call.outputs.clear();
  const Turn turn(*this, std::move(call.stack));
  Pool& pool = pool_or_default(call.pool);
  const bool restored = allocate_with_retry(subgraph, call, pool);
  if (subgraph.launches_ == 1) pool.map_ahead(sizes_of_next_outputs(subgraph.slots_));
  const bool is_marked = wants_marks(subgraph);
  // This mark keeps the launch from holding up reads of earlier results.
  if (is_marked) timeline_.mark();
  fill_addresses(subgraph, call, pool.scratch().address);
  const Recordings::Choice choice = choose_recording(subgraph, call);
  if (choice.recorded) pool.audit();
  if (choice.recording != nullptr) choice.recording->launch();
  stamp_outputs(subgraph, call);
  if (is_marked) timeline_.mark();
  return {choice.recorded, restored,       choice.repointed_slots,
          choice.evicted,  choice.seconds, subgraph.recordings_.size()};
}

void Runtime::prepare(Subgraph& subgraph, Pool* pool) {
  const Turn turn(*this);
  Pool& chosen = pool_or_default(pool);
  const Slots& slots = subgraph.slots_;
  if (chosen.budget().limit != kNoLimit) return;
  std::vector<size_t> sizes = sizes_of_next_outputs(slots);
  sizes.insert(sizes.end(), slots.output_sizes.begin(), slots.output_sizes.end());
  chosen.map_ahead(sizes);
  try {
    if (slots.scratch_size > chosen.scratch().nbytes) chosen.grow_scratch(slots.scratch_size);
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch)
    // The launch will make room, or report it.
  }
}

size_t Runtime::drop_recordings(Subgraph& subgraph) {
  const std::scoped_lock lock(mutex_);
  const size_t count = subgraph.recordings_.size();
  subgraph.recordings_.clear();
  return count;
}

void Runtime::relaunch(Subgraph& subgraph) {
  const std::scoped_lock lock(mutex_);
  Recording* recording = subgraph.recordings_.latest();
  if (recording == nullptr || subgraph.trims_seen_ != trims_) {
    throw std::invalid_argument("the subgraph has no recording to launch");
  }
  recording->launch();
}

Hold Runtime::allocate(size_t nbytes, Pool* pool, StackPtr stack) {
  const Turn turn(*this, std::move(stack));
  return allocate_in_heap(pool_or_default(pool), nbytes, nullptr);
}

Hold Runtime::allocate_copy(size_t nbytes, size_t bucket, Copy kind, StackPtr stack) {
  const Turn turn(*this, std::move(stack));
  return allocate_in_heap(pools_.front(), nbytes, of_copies_[kind], bucket);
}

Hold Runtime::allocate_in_heap(Pool& pool, size_t nbytes, const std::shared_ptr<Origin>& origin,
                               size_t bucket) {
  try {
    return pool.allocate(nbytes, origin, bucket);
  } catch (const OutOfMemory& error) {
    make_room(pool, error);
  }
  try {
    return pool.allocate(nbytes, origin);
  } catch (const OutOfMemory& error) {
    give_up(pool, error, nbytes, /*can_run_plain=*/false);
    throw;
  }
}

Pool* Runtime::open_pool(size_t roundup_power2_divisions) {
  const Turn turn(*this);
  return &pools_.emplace_back(source_, deaths_, Account{pools_opened_++, statistics_, history_},
                              roundup_power2_divisions);
}

void Runtime::close_pool(Pool* pool) {
  const Turn turn(*this);
  closed_pools_.push_back(pool);
  if (pool->has_cells()) trim_locked(pool);
  drop_closed_pools();
}

void Runtime::set_limit(size_t nbytes, Pool* pool) {
  const Turn turn(*this);
  pool_or_default(pool).set_limit(nbytes);
  if (pool != nullptr && pool->budget().reserved > nbytes) trim_locked(pool);
}

void Runtime::trim() {
  const Turn turn(*this);
  trim_locked(nullptr);
}

void Runtime::release_scratch() {
  const Turn turn(*this);
  for (Pool& pool : pools_) pool.release_scratch();
}

Statistics Runtime::statistics(Pool* only) {
  const Turn turn(*this);
  for (Pool& pool : pools_) {
    if (only == nullptr || only == &pool) pool.synchronize();
  }
  return only != nullptr ? only->account().own : statistics_;
}

Snapshot Runtime::snapshot(Pool* only, bool with_events) {
  const Turn turn(*this);
  Snapshot snapshot;
  for (Pool& pool : pools_) {
    if (only != nullptr && only != &pool) continue;
    pool.synchronize();
    pool.add_segments_to(snapshot);
  }
  if (!with_events) return snapshot;
  for (const MemoryEvent& event : history_.events()) {
    if (only == nullptr || only->account().pool == event.pool) snapshot.events.push_back(event);
  }
  return snapshot;
}

void Runtime::reset_peaks() {
  const Turn turn(*this);
  for (Pool& pool : pools_) {
    pool.synchronize();
    pool.account().own.reset_peaks();
  }
  statistics_.reset_peaks();
}

Usage Runtime::usage() {
  const Turn turn(*this);
  size_t nodes = 0;
  for (Pool& pool : pools_) {
    pool.synchronize();
    nodes += pool.node_count();
  }
  const auto current = [&](Statistics::Quantity quantity) {
    return static_cast<size_t>(statistics_.current(quantity));
  };
  const size_t scratch = current(Statistics::kScratchBytes);
  return {current(Statistics::kBlockBytes) - scratch, scratch, current(Statistics::kReservedBytes),
          nodes};
}

void Runtime::set_history(size_t capacity) {
  const Turn turn(*this);
  history_.set_capacity(capacity);
}

void Runtime::set_poison(bool poison) {
  const std::scoped_lock lock(mutex_);
  poison_ = poison;
}

// A dead value's block may be written at once: whatever still reads it is ahead in the queue.
void Runtime::collect_deaths() {
  Cell* dead = deaths_.take();
  if (dead == nullptr) return;
  std::vector<Block> to_poison;
  for (const Cell* cell = dead; poison_ && cell != nullptr; cell = cell->next_dead) {
    to_poison.push_back(cell->block);
  }
  while (dead != nullptr) dead = dead->pool->bury(dead);
  for (const Block& block : to_poison) queue_.fill(block.address, kPoison, block.nbytes);
  if (!closed_pools_.empty()) drop_closed_pools();
}

void Runtime::drop_closed_pools() {
  for (size_t i = closed_pools_.size(); i-- > 0;) {
    Pool* closed = closed_pools_[i];
    if (closed->has_cells()) continue;
    trim_locked(closed);
    std::erase(closed_pools_, closed);
    pools_.remove_if([&](const Pool& pool) { return &pool == closed; });
  }
}

void Runtime::trim_locked(Pool* only) {
  if (only != nullptr && only->budget().reserved == 0) return;
  queue_.wait();
  for (Pool& pool : pools_) {
    if (only != nullptr && only != &pool) continue;
    const size_t reserved = pool.budget().reserved;
    pool.trim();
    if (pool.budget().reserved != reserved) ++trims_;
  }
}

// One part of the pool, or another pool, may be sitting on the pages that are needed.
void Runtime::make_room(Pool& pool, const OutOfMemory& error) {
  pool.account().count(Statistics::kRetry);
  collect_deaths();
  trim_locked(is_over_limit(error) ? &pool : nullptr);
}

// Returns if the caller is to throw `error` as it is.
void Runtime::give_up(Pool& pool, const OutOfMemory& error, size_t asked_bytes,
                      bool can_run_plain) {
  const Budget& budget = pool.budget();
  const bool at_limit = is_over_limit(error);
  pool.account().count(Statistics::kOutOfMemory);
  pool.account().note(Action::kOutOfMemory, at_limit ? budget.room() : 0, asked_bytes);
  if (&pool == &pools_.front() || (can_run_plain && !at_limit)) return;
  Snapshot snapshot;
  pool.synchronize();
  pool.add_segments_to(snapshot);
  throw PoolError(at_limit ? PoolError::Kind::kAtLimit : PoolError::Kind::kDeviceFull,
                  std::move(snapshot), asked_bytes, budget.limit);
}

inline bool Runtime::allocate_with_retry(Subgraph& subgraph, Call& call, Pool& pool) {
  try {
    return allocate_outputs(subgraph, call, pool);
  } catch (const OutOfMemory& error) {
    call.outputs.clear();
    make_room(pool, error);
  }
  try {
    return allocate_outputs(subgraph, call, pool);
  } catch (const OutOfMemory& error) {
    call.outputs.clear();
    collect_deaths();
    // The pages that the attempt got are of no use, and a plain call may need them.
    trim_locked(&pool);
    const Slots& slots = subgraph.slots_;
    size_t asked_bytes = scratch_needed(slots, call);
    for (size_t i = 0; i < slots.output_sizes.size(); ++i) {
      if (!is_handed_on(slots, call, i)) asked_bytes += slots.output_sizes[i];
    }
    give_up(pool, error, asked_bytes, /*can_run_plain=*/true);
    throw;
  }
}

inline bool Runtime::allocate_outputs(Subgraph& subgraph, Call& call, Pool& pool) {
  const Slots& slots = subgraph.slots_;
  const size_t scratch_size = scratch_needed(slots, call);
  if (scratch_size > pool.scratch().nbytes) pool.grow_scratch(scratch_size);

  const size_t count = slots.output_sizes.size();
  const bool review = ++subgraph.launches_ % kLaunchesBetweenReviews == 0;
  call.outputs.resize(count);
  wanted_.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const std::shared_ptr<Origin>& origin = subgraph.origins_[i];
    if (review) origin->review();
    wanted_[i] = 0;
    if (is_handed_on(slots, call, i)) {
      call.outputs[i] = hold(call.inputs[slots.aliases[i]].cell.get());
    } else if (origin->escapes()) {
      call.outputs[i] = pool.allocate(slots.output_sizes[i], origin);
    } else {
      wanted_[i] = 1;
    }
  }
  return pool.advance(subgraph.producer_, wanted_, subgraph.origins_, call.outputs);
}

inline bool Runtime::wants_marks(const Subgraph& subgraph) {
  if (queue_.is_inline()) return false;
  return subgraph.is_long_ || timeline_.wants_marks(subgraph.producer_.id, subgraph.launches_);
}

inline void Runtime::stamp_outputs(const Subgraph& subgraph, Call& call) {
  const Stamp stamp = timeline_.stamp(subgraph.producer_.id);
  for (const Hold& output : call.outputs) output->stamp = stamp;
}

inline size_t Runtime::scratch_needed(const Slots& slots, const Call& call) const {
  if (queue_.is_inline()) return 0;
  size_t size = staging_offset(slots);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.inputs[i].on_host) size += block_size(slots.input_sizes[i]);
  }
  return size;
}

// Also queues the copies that bring inputs to the addresses where the executable expects them.
inline void Runtime::fill_addresses(const Subgraph& subgraph, Call& call, Address scratch) {
  const Slots& slots = subgraph.slots_;
  const size_t inputs = call.inputs.size();
  std::vector<Address>& addresses = call.addresses;
  addresses.resize(inputs + call.outputs.size() + 1);
  for (size_t i = 0; i < inputs; ++i) addresses[i] = call.inputs[i].address;
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    addresses[inputs + i] = call.outputs[i]->block.address;
  }
  addresses.back() = slots.scratch_size == 0 ? 0 : scratch;
  if (queue_.is_inline()) return;

  bool has_uploads = false;
  for (size_t i = 0; i < inputs; ++i) {
    if (!call.inputs[i].on_host) continue;
    addresses[i] = 0;
    has_uploads = true;
  }
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const int alias = slots.aliases[i];
    if (alias == kNoInput) continue;
    const Input& input = call.inputs[alias];
    addresses[alias] = addresses[inputs + i];
    if (!input.handed_on && !input.on_host) {
      queue_.copy(addresses[alias], input.address, slots.input_sizes[alias]);
    }
  }
  if (has_uploads) upload_inputs(subgraph, call, scratch);
}

// Gives an address to each input on the host that has none yet.
void Runtime::upload_inputs(const Subgraph& subgraph, Call& call, Address scratch) {
  const Slots& slots = subgraph.slots_;
  std::vector<Address>& addresses = call.addresses;
  const Address row =
      uploads_only_scalars(slots, call) ? scalars_.row_of(subgraph.producer_.id) : 0;
  Address staging = row != 0 ? row : scratch + staging_offset(slots);
  uploads_.clear();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!call.inputs[i].on_host) continue;
    const size_t nbytes = slots.input_sizes[i];
    if (addresses[i] == 0) addresses[i] = std::exchange(staging, staging + block_size(nbytes));
    uploads_.push_back({addresses[i], reinterpret_cast<void*>(call.inputs[i].address), nbytes});
  }
  if (row != 0) {
    scalars_.upload(uploads_);
  } else {
    queue_.upload(uploads_);
  }
}

inline Recordings::Choice Runtime::choose_recording(Subgraph& subgraph, const Call& call) const {
  // A driver may tie a recording to the pages that were behind its addresses.
  if (std::exchange(subgraph.trims_seen_, trims_) != trims_) subgraph.recordings_.clear();

  Recordings::Choice choice{};
  if (subgraph.recordings_.find(call.addresses, choice)) return choice;
  uint64_t arena_key = 0;
  const auto add = [&](const Hold& cell) {
    arena_key = hash_combine(arena_key, cell && cell->in_arena ? cell->block.address : 0);
  };
  for (const Input& input : call.inputs) add(input.cell);
  for (const Hold& output : call.outputs) add(output);
  return subgraph.recordings_.bind(call.addresses, arena_key);
}

}  // namespace gtrees
