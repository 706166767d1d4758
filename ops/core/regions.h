// Finds the loops and branches in a capture, which is one flat list of operations.
//
// A *region* is the body of a loop or of a branch. XLA is given each as a loop of exactly two
// trips, with a *mark* before it and one inside; see gtrees/_compile/cuda/regions.py. So the
// capture holds the body twice in a row, and the two inner marks are as far apart as it is long.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace gtrees {

struct Mark {
  enum Role : uint8_t { kNone, kBeforeLoop, kBeforeBranch, kInside };

  Role role = kNone;
  // The marks of a region share this. Another region may use it once this one has ended.
  uint64_t key = 0;
};

// One entry of the folded list.
struct Entry {
  enum Kind : uint8_t {
    kWork,
    kDecide,  // A mark, which says whether its region is to make a trip, or another one.
    kLoop,    // The entries from here to the matching end are the region.
    kBranch,
    kEnd,
  };

  Kind kind;
  size_t operation = 0;  // Its position in the capture, for work and decisions.
  size_t region = 0;     // For all but work. Regions are numbered from zero.
};

// Two runs of one operation are at least alike: a library may leave other bytes in their padding.
enum class Likeness : uint8_t { kDifferent, kAlike, kIdentical };
using Compare = std::function<Likeness(size_t, size_t)>;

// Returns the operations with each body once. Throws Refused unless the capture proves where each
// body lies.
std::vector<Entry> fold_regions(std::span<const Mark> marks, const Compare& compare);

}  // namespace gtrees
