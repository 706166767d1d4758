// Which numbers are uploaded. The rig checks that each launch reads the right ones.
#include "core/scalars.h"

#include "tests/check.h"
#include "tests/rig.h"

namespace gtrees::test {
namespace {

TEST(scalars, only_a_change_is_uploaded) {
  Rig rig;
  Function first = rig.function({4, 8}, {64}, /*scratch=*/4096);
  Function second = rig.function({4}, {64}, /*scratch=*/4096);
  const Value rate = rig.on_host(4);
  Value count;
  for (int i = 0; i < 100; ++i) {
    if (i % 10 == 0) count = rig.on_host(8);
    rig.call(first, {rate, count});
    rig.call(second, {rate});
    if (i == 50) rig.runtime.trim();
  }
  rig.verify();
  CHECK_EQ(rig.queue.upload_count(), 11);
}

TEST(scalars, functions_may_share_a_row) {
  Rig rig;
  std::vector<Function> functions;
  Values numbers;
  for (size_t i = 0; i < Scalars::kRows + 8; ++i) {
    functions.push_back(rig.function({4}, {4}));
    numbers.push_back(rig.on_host(4));
  }
  for (int round = 0; round < 3; ++round) {
    for (size_t i = 0; i < functions.size(); ++i) rig.call(functions[i], {numbers[i]});
  }
  rig.verify();
  CHECK_EQ(rig.queue.upload_count(), functions.size() + 32);
}

TEST(scalars, a_number_may_move_between_inputs) {
  Rig rig;
  Function function = rig.function({4, 4}, {4});
  const Value number = rig.on_host(4);
  for (int i = 0; i < 4; ++i) {
    rig.call(function, {number, rig.foreign(4)});
    rig.call(function, {rig.foreign(4), number});
    rig.call(function, {rig.on_host(4), number});
  }
  rig.verify();
}

TEST(scalars, other_host_data_is_always_uploaded) {
  const std::vector<std::pair<Sizes, size_t>> cases{
      {{4}, /*donated=*/1}, {{4, 16}, 0}, {{4, 0}, 0}, {Sizes(Scalars::kPerRow + 1, 4), 0}};
  for (const auto& [sizes, donated] : cases) {
    Rig rig;
    Function function = rig.function(sizes, {4}, 0, donated);
    Values inputs;
    for (const size_t nbytes : sizes) inputs.push_back(rig.on_host(nbytes));
    for (int i = 0; i < 5; ++i) rig.call(function, Values(inputs));
    rig.verify();
    CHECK_EQ(rig.queue.upload_count(), 5);
  }
}

TEST(scalars, a_failed_upload_is_not_trusted) {
  Rig rig;
  Function function = rig.function({4}, {4});
  const Value number = rig.on_host(4);
  rig.call(function, {number});
  rig.queue.spoil_upload();
  CHECK_THROWS(std::runtime_error, rig.call(function, {rig.on_host(4)}));
  rig.call(function, {number});
  rig.verify();
}

}  // namespace
}  // namespace gtrees::test
