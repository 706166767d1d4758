#include "core/regions.h"

#include <map>

#include "core/relocation.h"

namespace gtrees {
namespace {

[[noreturn]] void refuse() { throw Refused("the bodies of its loops and branches are not clear"); }

class Folder {
 public:
  Folder(std::span<const Mark> marks, const Compare& compare) : marks_(marks), compare_(compare) {}

  std::vector<Entry> run() {
    fold(0, marks_.size());
    return std::move(entries_);
  }

 private:
  // A region whose first mark has been seen. Its first trip may be taken to start anywhere from
  // `earliest` to `latest`.
  struct Region {
    size_t number;
    bool is_loop;
    size_t inner_mark;
    size_t earliest;
    size_t latest;
    size_t length;
  };

  // NOLINTNEXTLINE(misc-no-recursion)
  void fold(size_t begin, size_t end, const Region* around = nullptr) {
    // XLA may run the first marks of several regions before any of their bodies.
    std::map<size_t, Region> announced;
    for (size_t at = begin; at < end;) {
      if (!announced.empty() && announced.begin()->first <= at) {
        const Region region = announced.extract(announced.begin()).mapped();
        if (at > region.latest || at + 2 * region.length > end) refuse();
        entries_.push_back({region.is_loop ? Entry::kLoop : Entry::kBranch, 0, region.number});
        fold(at, at + region.length, &region);
        entries_.push_back({Entry::kEnd, 0, region.number});
        at += 2 * region.length;
        continue;
      }
      if (marks_[at].role == Mark::kNone) {
        entries_.push_back({Entry::kWork, at});
      } else if (marks_[at].role != Mark::kInside) {
        const Region region = find_region(at);
        if (!announced.emplace(region.earliest, region).second) refuse();
        entries_.push_back({Entry::kDecide, at, region.number});
      } else if (around == nullptr || at != around->inner_mark) {
        refuse();
      } else if (around->is_loop) {
        entries_.push_back({Entry::kDecide, at, around->number});
      }
      ++at;
    }
    if (!announced.empty()) refuse();
  }

  size_t next_inner_mark(size_t after) const {
    for (size_t at = after + 1; at < marks_.size(); ++at) {
      if (marks_[at].role == Mark::kNone || marks_[at].key != marks_[after].key) continue;
      if (marks_[at].role == Mark::kInside) return at;
      break;
    }
    refuse();
  }

  // The inner mark may be anywhere in the body, so the body starts where the repetition does. If
  // the operations before the loop happen to end as the body does, it seems to start earlier. That
  // is harmless if they are identical, as `x (b x)...` and `(x b)... x` run the same operations.
  Region find_region(size_t first_mark) {
    const size_t inner = next_inner_mark(first_mark);
    const size_t length = next_inner_mark(inner) - inner;
    const auto repeats = [&](size_t at) {
      return at + length < marks_.size() && compare_(at, at + length) != Likeness::kDifferent;
    };
    size_t earliest = inner;
    while (earliest > first_mark + 1 && inner - earliest + 1 < length && repeats(earliest - 1)) {
      --earliest;
    }
    size_t end = inner;
    while (end < inner + length && repeats(end)) ++end;
    if (end < earliest + length) refuse();
    const size_t latest = end - length;
    for (size_t at = earliest; at < latest; ++at) {
      const bool is_mark = marks_[at].role != Mark::kNone;
      if (is_mark || compare_(at, at + length) != Likeness::kIdentical) refuse();
    }
    const bool is_loop = marks_[first_mark].role == Mark::kBeforeLoop;
    return {region_count_++, is_loop, inner, earliest, latest, length};
  }

  std::span<const Mark> marks_;
  const Compare& compare_;
  std::vector<Entry> entries_;
  size_t region_count_ = 0;
};

}  // namespace

std::vector<Entry> fold_regions(std::span<const Mark> marks, const Compare& compare) {
  return Folder(marks, compare).run();
}

}  // namespace gtrees
