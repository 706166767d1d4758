// A folded capture runs what its program would, for any numbers of trips.
#include "core/regions.h"

#include <map>
#include <random>
#include <string_view>

#include "core/hash.h"
#include "core/relocation.h"
#include "tests/check.h"
#include "tests/rig.h"

namespace gtrees::test {
namespace {

// NOLINTBEGIN(misc-no-recursion)

// In a program, a letter is an operation. "L1" and "B1" are the marks before the loop or branch
// with the key 1, "(" and ")" enclose its body, and "M1" is the mark inside.
struct Capture {
  explicit Capture(std::string_view program) { add(program); }

  // Returns the rest of the program, after the body that has ended.
  std::string_view add(std::string_view rest) {
    static const std::map<char, Mark::Role> kRoles{
        {'L', Mark::kBeforeLoop}, {'B', Mark::kBeforeBranch}, {'M', Mark::kInside}};
    while (!rest.empty() && rest[0] != ')') {
      if (rest[0] == '(') {
        add(rest.substr(1));
        rest = add(rest.substr(1)).substr(1);
        continue;
      }
      const bool is_mark = kRoles.contains(rest[0]);
      marks.push_back(is_mark ? Mark{kRoles.at(rest[0]), static_cast<uint64_t>(rest[1])} : Mark{});
      names.emplace_back(rest.substr(0, is_mark ? 2 : 1));
      rest.remove_prefix(names.back().size());
    }
    return rest;
  }

  // "y" and "z" are one kernel, with different bytes among its arguments.
  std::vector<Entry> fold() const {
    return fold_regions(marks, [&](size_t a, size_t b) {
      if (names[a] == names[b]) return Likeness::kIdentical;
      return names[a] >= "y" && names[b] >= "y" ? Likeness::kAlike : Likeness::kDifferent;
    });
  }

  std::vector<Mark> marks;
  std::vector<std::string> names;
};

std::string folded(std::string_view program) {
  const Capture capture(program);
  std::string result;
  for (const Entry& entry : capture.fold()) {
    const bool is_operation = entry.kind == Entry::kWork || entry.kind == Entry::kDecide;
    result += is_operation ? capture.names[entry.operation] : entry.kind == Entry::kEnd ? ")" : "(";
  }
  return result;
}

TEST(regions, keeps_each_body_once) {
  CHECK(folded("abc") == "abc");
  CHECK(folded("aL1b(cM1d)e") == "aL1b(cM1d)e");
  CHECK(folded("B1(aM1b)") == "B1(ab)");
  CHECK(folded("L1B2(aM1)(M2b)") == "L1B2(aM1)(b)");
  CHECK(folded("L1(L2(M2a)bM1)L1(M1)") == "L1(L2(M2a)bM1)L1(M1)");
}

TEST(regions, starts_early_only_over_identical_operations) {
  CHECK(folded("L1b(aM1b)c") == "L1(baM1)bc");
  CHECK_THROWS(Refused, folded("L1y(aM1z)c"));
  // Where nothing else fits, the two trips may differ in their padding.
  CHECK(folded("L1ayM1azM1") == "L1(ayM1)");
}

TEST(regions, refuses_what_is_not_two_equal_trips) {
  for (const char* program : {"L1", "M1", "L1aM1", "L1aM1bcM1d", "L1(M1)M1", "L1L1(M1)(M1)",
                              "L1(aM2)", "L1(L2aM1)(M2b)"}) {
    within(program, [&] { CHECK_THROWS(Refused, folded(program)); });
  }
}

// Draws its operations from so few that what precedes a body often looks like its end.
std::string random_block(std::mt19937_64& random, char key, const std::string& inner_mark) {
  const auto work = [&] { return std::string(random() % 3, "ab"[random() % 2]); };
  std::vector<std::string> parts(1 + (random() % 3));
  for (std::string& part : parts) {
    part = work();
    if (key > '3' || random() % 2 == 0) continue;
    part += {"LB"[random() % 2], key};
    part += work();
    part += "(" + random_block(random, static_cast<char>(key + 1), {'M', key}) + ")";
  }
  parts.insert(parts.begin() + static_cast<int>(random() % (parts.size() + 1)), inner_mark);
  std::string block;
  for (const std::string& part : parts) block += part;
  return block;
}

Tag after(Tag state, char operation) { return hash_combine(state, operation); }
bool decision(Tag state) { return (hash_combine(state, 1) >> 20) % 5 < 3; }

// Runs the program as it was written. `flags` has the latest decision for each key.
Tag interpret(std::string_view program, Tag state, std::map<char, bool>& flags) {
  for (size_t at = 0; at < program.size(); ++at) {
    const char letter = program[at];
    if (letter == 'L' || letter == 'B') {
      const char key = program[at + 1];
      flags[key] = decision(state = after(state, letter));
      const size_t open = program.find('(', at);
      state = interpret(program.substr(at + 2, open - at - 2), state, flags);
      at = open;
      for (int depth = 1; depth > 0;) depth += program[++at] == '(' ? 1 : -int{program[at] == ')'};
      std::string body(program.substr(open + 1, at - open - 1));
      if (letter == 'B') body.erase(body.find(std::string{'M', key}), 2);
      for (bool goes_on = flags[key]; goes_on; goes_on = letter == 'L' && flags[key]) {
        state = interpret(body, state, flags);
      }
    } else if (letter == 'M') {
      flags[program[++at]] = decision(state = after(state, letter));
    } else {
      state = after(state, letter);
    }
  }
  return state;
}

// Runs entries as conditional nodes do.
Tag run(const Capture& capture, std::span<const Entry> entries, Tag state,
        std::map<size_t, bool>& flags) {
  for (size_t at = 0; at < entries.size(); ++at) {
    const auto [kind, operation, region] = entries[at];
    if (kind == Entry::kWork || kind == Entry::kDecide) {
      state = after(state, capture.names[operation][0]);
      if (kind == Entry::kDecide) flags[region] = decision(state);
      continue;
    }
    const size_t first = at + 1;
    while (entries[at].kind != Entry::kEnd || entries[at].region != region) ++at;
    for (bool goes_on = flags[region]; goes_on; goes_on = kind == Entry::kLoop && flags[region]) {
      state = run(capture, entries.subspan(first, at - first), state, flags);
    }
  }
  return state;
}

TEST(regions, random_programs_run_late_as_they_were_written) {
  Rig rig;
  std::mt19937_64 random(0);
  const Hold cell = rig.runtime.allocate(kBlockUnit);
  const Address state = cell->block.address;
  size_t refused = 0;
  for (int i = 0; i < 500; ++i) {
    const std::string program = random_block(random, '1', "");
    const Capture capture(program);
    std::vector<Entry> entries;
    if (throws<Refused>([&] { entries = capture.fold(); })) {
      ++refused;
      continue;
    }
    Tag wanted = random();
    rig.memory.write(state, kBlockUnit, wanted);
    // Each launch decides from what the one before has left, which the host never reads.
    for (int launch = 0; launch < 8; ++launch) {
      rig.queue.push([&] {
        std::map<size_t, bool> flags;
        const Tag before = rig.memory.read(state, kBlockUnit);
        rig.memory.write(state, kBlockUnit, run(capture, entries, before, flags));
      });
      std::map<char, bool> flags;
      wanted = interpret(program, wanted, flags);
    }
    rig.verify();
    within(program, [&] { CHECK_EQ(rig.memory.read(state, kBlockUnit), wanted); });
  }
  CHECK_LE(refused, 50);
}

// NOLINTEND(misc-no-recursion)

}  // namespace
}  // namespace gtrees::test
