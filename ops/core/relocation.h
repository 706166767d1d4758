// Finds the pointers in a capture by comparing it with a second one, made on other memory.
#pragma once

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <vector>

#include "core/memory_source.h"

namespace gtrees {

// The capture cannot be moved safely. The message says why.
class Refused : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Extent {
  Address base = 0;
  size_t size = 0;

  bool contains(Address address) const { return address >= base && address - base < size; }
};

struct Allocation {
  Extent extent;
  uint64_t id;  // Never reused, even if the address is.
};

using Arguments = std::vector<std::byte>;

// Memory that a library has allocated for one of its calls, such as a solver's.
struct Workspace {
  Extent extent;
  size_t first_operation = 0;  // Earlier ones that point there mean an earlier workspace.
};

// What one capture showed.
struct Observation {
  std::vector<Extent> slots;            // Inputs, then outputs.
  std::vector<Allocation> allocations;  // All that some word of the arguments points into.
  std::vector<Arguments> arguments;     // Of each operation.
  std::vector<Workspace> workspaces;    // Those that the graph itself would allocate, in order.
};

// The bytes at `position` in an operation's arguments point `offset` bytes into `slot`.
struct Relocation {
  size_t position;
  size_t slot;
  size_t offset;
  size_t nbytes = sizeof(uint64_t);  // Four if only the low half of the pointer is there.

  bool operator==(const Relocation&) const = default;
};

struct Relocations {
  // For each operation. The scratch is the slot after the outputs.
  std::vector<std::vector<Relocation>> of_operation;
  // Memory that is no slot and must stay where it is for as long as the capture is used.
  std::vector<Allocation> constants;
  size_t scratch_size = 0;  // XLA's own, and behind it the workspaces.
};

// Throws Refused unless every word that could be an address is a slot's, a workspace's or a
// constant's. With `has_workspaces`, libraries may have taken memory from XLA's allocator, which
// must not have been freed before the capture ended.
Relocations find_relocations(const Observation& first, const Observation& second,
                             size_t scratch_size, bool has_workspaces = false);

// A slot and an offset into it, or without a slot an absolute address.
struct Place {
  std::optional<size_t> slot;
  size_t offset;
};

struct Move {
  Place from;
  Place to;
  size_t nbytes;
};

// Orders moves into whole slots that are meant to happen at once, so that none overwrites what
// another has yet to read. The moves of one round are independent. A cycle is broken through the
// scratch, which then grows.
std::vector<std::vector<Move>> schedule_moves(std::vector<Move> moves, size_t scratch_slot,
                                              size_t& scratch_size);

}  // namespace gtrees
