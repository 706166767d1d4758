#include "core/pool.h"

#include <iterator>
#include <unordered_map>

namespace gtrees {

Pool::Pool(MemorySource& source, Deaths& deaths, const Account& account, size_t divisions)
    : deaths_(deaths),
      account_(account),
      arena_(source, budget_, &account_, divisions),
      heap_(source, budget_, &account_, divisions),
      scratch_area_(source, budget_, &account_),
      tree_(arena_) {}

void Pool::set_expandable(bool expandable) {
  for (Allocator* part : {&arena_, &heap_, &scratch_area_}) part->set_expandable(expandable);
}

bool Pool::advance(Producer& producer, std::span<const uint8_t> wanted,
                   std::span<const std::shared_ptr<Origin>> origins, std::span<Hold> outputs) {
  Tree::Step step{};
  try {
    step = tree_.advance(producer, wanted);
  } catch (const std::logic_error&) {
    report_strays();
    throw;
  }
  BlockSums born;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] != 0) outputs[i] = give_birth(step.cells[i], origins[i], born);
  }
  account_.add(born);
  if (account_.history.is_on()) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i] != 0) note_birth(step.cells[i]);
    }
  }
  return step.restored;
}

void Pool::map_ahead(std::span<const size_t> sizes) {
  if (sizes.empty() || budget_.limit != kNoLimit) return;
  synchronize();
  std::vector<Address> taken;
  taken.reserve(sizes.size());
  try {
    for (const size_t size : sizes) taken.push_back(arena_.allocate(size));
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch)
    // They may never be needed.
  }
  for (const Address address : taken) arena_.free(address);
}

Hold Pool::allocate(size_t nbytes, const std::shared_ptr<Origin>& origin, size_t bucket) {
  Allocator::Range& range = bucket == 0 ? heap_.take(nbytes) : heap_.take_in_bucket(nbytes, bucket);
  return add_heap_cell(range, origin ? origin : by_hand_);
}

Cell* Pool::bury(Cell* dead) {
  const bool has_history = account_.history.is_on();
  BlockSums died;
  while (dead != nullptr && dead->pool == this) {
    Cell* cell = std::exchange(dead, dead->next_dead);
    died.add(cell->size, cell->block.nbytes);
    cell->origin->count(cell->in_arena, -1);
    if (has_history) note_death(cell->block, cell->origin);
    if (cell->stack) cell->stack.reset();
    if (cell->in_arena) {
      tree_.bury(cell);
    } else {
      free_heap_cell(cell);
    }
  }
  account_.subtract(died);
  return dead;
}

// Whole pages keep it in one size class, where it grows without moving.
void Pool::grow_scratch(size_t nbytes) {
  release_scratch();
  const size_t size = round_up(nbytes, kPageUnit);
  scratch_ = {scratch_area_.allocate(size), size};
  BlockSums born;
  born.add(size, size);
  account_.add(born);
  account_.add(Statistics::kScratchBytes, kLarge, static_cast<int64_t>(size));
  account_.note(Action::kAlloc, scratch_.address, size, of_scratch_);
}

void Pool::release_scratch() {
  if (scratch_.nbytes == 0) return;
  const Block block = std::exchange(scratch_, {});
  scratch_area_.free(block.address);
  BlockSums died;
  died.add(block.nbytes, block.nbytes);
  account_.subtract(died);
  account_.add(Statistics::kScratchBytes, kLarge, -static_cast<int64_t>(block.nbytes));
  note_death(block, of_scratch_);
}

HeapCheckpoint Pool::checkpoint() const {
  HeapCheckpoint checkpoint{&account_, account_.pool, heap_.pages_mapped()};
  for (const Cell& cell : heap_cells_.items()) {
    if (cell.range != nullptr && cell.origin == by_hand_) checkpoint.blocks.push_back(cell.block);
  }
  std::ranges::sort(checkpoint.blocks);
  return checkpoint;
}

std::vector<Hold> Pool::restore(const HeapCheckpoint& checkpoint) {
  check_restorable(checkpoint);
  Checkpoint freed;
  std::ranges::set_difference(checkpoint.blocks, heap_.checkpoint(), std::back_inserter(freed));
  for (const Block& block : freed) {
    if (heap_.is_mapped(block, checkpoint.pages_mapped)) continue;
    throw std::invalid_argument(
        "The checkpoint's segments are gone: the pool gave them back, in empty_cache() or at its "
        "limit. Take a new checkpoint.");
  }
  const auto taken = std::ranges::find_if(freed, [&](Block b) { return !heap_.can_claim(b); });
  if (taken != freed.end()) {
    heap_.drop_index();
    throw std::invalid_argument("A newer block that is still held overlaps the checkpoint's " +
                                std::to_string(taken->nbytes) + " bytes at address " +
                                std::to_string(taken->address) + ". Drop it before restoring.");
  }
  std::vector<Hold> revived;
  revived.reserve(freed.size());
  for (const Block& block : freed) revived.push_back(add_heap_cell(*heap_.claim(block), by_hand_));
  heap_.drop_index();
  return revived;
}

void Pool::check_restorable(const HeapCheckpoint& checkpoint) const {
  if (checkpoint.account != &account_ || checkpoint.pool != account_.pool) {
    throw std::invalid_argument(
        "The checkpoint belongs to another pool. Restore it on the pool that made it.");
  }
  const int64_t results = account_.own.current(Statistics::kBlocks) - by_hand_->alive();
  if (tree_.node_count() > 1 || results != 0) {
    throw std::invalid_argument(
        "A graph tree is using this pool, and makes its own restores. Give gtrees.jit another "
        "pool, or drop its results and call gtrees.reset() first.");
  }
}

// The statistics count cells, apart from the allocators, so the two check each other.
void Pool::audit() {
  synchronize();
  const size_t bytes =
      arena_.allocated_bytes() + heap_.allocated_bytes() + scratch_area_.allocated_bytes();
  if (std::cmp_equal(bytes, account_.own.current(Statistics::kBlockBytes))) return;
  report_strays();
  throw std::logic_error("the graph tree knows a block that the pool does not hold");
}

void Pool::leak(size_t nbytes, bool in_arena) {
  synchronize();
  (in_arena ? arena_ : heap_).allocate(nbytes);
}

void Pool::trim() {
  synchronize();
  tree_.clear();
  release_scratch();
  for (Allocator* part : {&arena_, &heap_, &scratch_area_}) part->trim();
  heap_cells_.shrink_if_unused();
}

void Pool::synchronize() {
  try {
    tree_.synchronize();
  } catch (const std::logic_error&) {
    report_strays();
    throw;
  }
}

void Pool::add_segments_to(Snapshot& snapshot) const {
  std::unordered_map<Address, const Cell*> cells;
  for (const Cell* cell : tree_.live_cells()) cells.emplace(cell->block.address, cell);
  for (const Cell& cell : heap_cells_.items()) {
    if (cell.range != nullptr) cells.emplace(cell.block.address, &cell);
  }
  const auto name_holder = [&](Part part, Run::Piece& piece) -> std::string {
    if (!piece.nbytes) return {};
    if (part == Part::kScratch) return of_scratch_->name;
    const auto found = cells.find(piece.address);
    if (found == cells.end()) return {};
    // The allocator knows only which call restored the block, not which one filled it.
    piece.stack = found->second->stack;
    return found->second->origin->name;
  };
  const auto add = [&](Part part, const Allocator& allocator) {
    for (Run& run : allocator.runs()) {
      std::vector<std::string> holders;
      holders.reserve(run.pieces.size());
      for (Run::Piece& piece : run.pieces) holders.push_back(name_holder(part, piece));
      snapshot.segments.push_back({account_.pool, part, std::move(run), std::move(holders)});
    }
  };
  add(Part::kArena, arena_);
  add(Part::kHeap, heap_);
  add(Part::kScratch, scratch_area_);
}

bool Pool::has_cells() const {
  return account_.own.current(Statistics::kBlocks) > (scratch_.nbytes == 0 ? 0 : 1);
}

Hold Pool::add_heap_cell(Allocator::Range& range, const std::shared_ptr<Origin>& origin) {
  Cell* cell = &heap_cells_.take();
  cell->block = {range.address, range.nbytes};
  cell->size = range.size;
  cell->range = &range;
  cell->stamp = {};
  BlockSums born;
  Hold held = give_birth(cell, origin, born);
  account_.add(born);
  if (account_.history.is_on()) note_birth(cell);
  return held;
}

void Pool::free_heap_cell(Cell* cell) {
  heap_.free(*std::exchange(cell->range, nullptr));
  heap_cells_.put_back(*cell);
}

inline Hold Pool::give_birth(Cell* cell, const std::shared_ptr<Origin>& origin, BlockSums& born) {
  if (cell->origin != origin) {
    cell->origin = origin;
    cell->pool = this;
    cell->deaths = &deaths_;
    cell->size = heap_.size_for(cell->block.nbytes);
  }
  origin->count(cell->in_arena, +1);
  born.add(cell->size, cell->block.nbytes);
  cell->holders.store(1, std::memory_order_relaxed);
  return Hold(cell);
}

void Pool::note_birth(Cell* cell) const {
  cell->stack = account_.history.stack();
  account_.note(Action::kAlloc, cell->block.address, cell->block.nbytes, cell->origin);
}

// The queue orders the block's reuse, so no free is ever pending.
void Pool::note_death(Block block, const OriginPtr& origin) const {
  account_.note(Action::kFreeRequested, block.address, block.nbytes, origin);
  account_.note(Action::kFreeCompleted, block.address, block.nbytes, origin);
}

// Returns if there are none.
void Pool::report_strays() {
  Snapshot snapshot;
  add_segments_to(snapshot);
  bool found = false;
  for (const Snapshot::Segment& segment : snapshot.segments) {
    for (size_t i = 0; i < segment.holders.size(); ++i) {
      const Run::Piece& piece = segment.run.pieces[i];
      if (!piece.nbytes || !segment.holders[i].empty()) continue;
      (segment.part == Part::kArena ? arena_ : heap_).free(piece.address);
      found = true;
    }
  }
  heap_.drop_index();
  if (found) throw PoolError(PoolError::Kind::kStrayBlocks, std::move(snapshot));
}

}  // namespace gtrees
