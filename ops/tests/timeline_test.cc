// What a read waits for. The queue is stalled, so it has run only what somebody has waited for.
#include "core/timeline.h"

#include "tests/check.h"
#include "tests/rig.h"

namespace gtrees::test {
namespace {

constexpr int kLongLoop = 4 * Timeline::kRestingLaunches;

struct Stalled : Rig {
  Stalled() { queue.stall(); }

  // Returns a function that has been launched too often to be marked for being new.
  Function old_function() {
    Function made = function({}, {4});
    for (int i = 0; i < Timeline::kMarkedLaunches; ++i) result_of(made);
    timeline.wait_for_all();
    return made;
  }
  Value result_of(Function& made) { return call(made, {}).front(); }

  Timeline& timeline = runtime.timeline();
};

TEST(timeline, a_new_function_neither_holds_up_reads_nor_is_held_up) {
  Stalled rig;
  Function old = rig.old_function();
  Function fresh = rig.function({}, {4});
  const Values values{rig.result_of(old), rig.result_of(fresh), rig.result_of(old)};
  for (size_t i = 0; i < 2; ++i) {
    CHECK(!rig.timeline.is_ready(*values[i]->cell));
    rig.read(*values[i]);
    CHECK(rig.timeline.is_ready(*values[i]->cell));
    CHECK(!rig.timeline.is_ready(*values[i + 1]->cell));
  }
}

TEST(timeline, a_long_launch_is_always_marked) {
  Stalled rig;
  Function old = rig.old_function();
  Function large = rig.function({}, {4}, /*scratch=*/256 * kMiB);
  for (int i = 0; i < kLongLoop; ++i) rig.result_of(large);
  const Values values{rig.result_of(old), rig.result_of(large), rig.result_of(old)};
  for (size_t i = 0; i < 2; ++i) {
    rig.timeline.wait(*values[i]->cell);
    CHECK(!rig.timeline.is_ready(*values[i + 1]->cell));
  }
}

TEST(timeline, late_reads_drain_the_queue_only_at_first) {
  for (const bool reads : {false, true}) {
    Stalled rig;
    Function step = rig.old_function();
    Value previous = rig.result_of(step);
    int drains = 0;
    for (int i = 0; i < kLongLoop; ++i) {
      Value latest = rig.result_of(step);
      reads ? rig.read(*previous) : rig.timeline.wait(*previous->cell);
      drains += rig.queue.idle() ? 1 : 0;
      previous = std::move(latest);
    }
    CHECK_EQ(drains, 1);
  }
}

TEST(timeline, launches_that_are_read_at_once_or_never_make_few_marks) {
  for (const bool reads : {false, true}) {
    Stalled rig;
    Function step = rig.old_function();
    const size_t before = rig.queue.fence_count();
    for (int i = 0; i < kLongLoop; ++i) {
      const Value value = rig.result_of(step);
      if (reads) rig.read(*value);
    }
    CHECK_LE(rig.queue.fence_count() - before, kLongLoop / 100);
  }
}

TEST(timeline, marks_that_save_nothing_are_given_a_rest) {
  Stalled rig;
  Function first = rig.old_function();
  Function second = rig.old_function();
  const size_t before = rig.queue.fence_count();
  for (int i = 0; i < kLongLoop; ++i) {
    const Values values{rig.result_of(first), rig.result_of(second)};
    rig.queue.wait();
    rig.read(*values[0]);
  }
  CHECK_LE(rig.queue.fence_count() - before, kLongLoop / 3);
}

TEST(timeline, reads_learn_not_to_wait_for_work_of_others) {
  Stalled rig;
  Function step = rig.old_function();
  size_t drains = 0;
  for (int i = 0; i < kLongLoop; ++i) {
    const Value value = rig.result_of(step);
    rig.queue.push([] {});
    rig.read(*value);
    drains += rig.queue.idle() ? 1 : 0;
  }
  CHECK_LE(drains, Timeline::kLaunchesBetweenProbes);
}

TEST(timeline, asking_ahead_keeps_later_work_out_of_the_way) {
  for (const bool polls : {false, true}) {
    Stalled rig;
    Function step = rig.old_function();
    const Value value = rig.result_of(step);
    const size_t made = rig.queue.pushed();
    polls ? CHECK(!rig.timeline.is_ready(*value->cell)) : rig.timeline.expect_read(*value->cell);
    const Value later = rig.result_of(step);
    rig.queue.run_until(made);
    CHECK(rig.timeline.is_ready(*value->cell));
    rig.read(*value);
    CHECK(!rig.queue.idle());
  }
}

TEST(timeline, a_donated_block_is_not_ready_for_having_held_a_finished_value) {
  Stalled rig;
  Function step = rig.function({64}, {64}, 0, /*donated=*/1);
  Values state = rig.foreign(Sizes{64});
  for (int i = 0; i < 2 * Timeline::kMarkedLaunches; ++i) {
    state = rig.call(step, std::move(state));
    CHECK(!rig.timeline.is_ready(*state[0]->cell));
    rig.read(*state[0]);
  }
}

TEST(timeline, a_block_that_no_launch_fills_waits_for_the_whole_queue) {
  Stalled rig;
  const Value source = rig.foreign(64);
  for (const bool is_stamped : {true, false, true}) {
    const Hold cell = rig.runtime.allocate(64);
    rig.queue.copy(cell->block.address, source->address, 64);
    if (is_stamped) cell->stamp = rig.timeline.stamp();
    CHECK(!rig.timeline.is_ready(*cell));
    Tag tag = kGarbage;
    rig.timeline.read(&tag, *cell);
    CHECK_EQ(tag, source->tag);
  }
}

TEST(timeline, values_outlive_their_marks_and_their_function) {
  Stalled rig;
  Values values;
  {
    Function large = rig.function({}, {4}, /*scratch=*/256 * kMiB);
    for (int i = 0; i < 3000; ++i) values.push_back(rig.result_of(large));
  }
  for (const Value& value : values) rig.read(*value);
}

TEST(timeline, a_launch_goes_on_without_its_marks) {
  Stalled rig;
  rig.queue.refuse_fences();
  Function step = rig.function({}, {4});
  const Values values{rig.result_of(step), rig.result_of(step)};
  for (const Value& value : values) rig.read(*value);
}

}  // namespace
}  // namespace gtrees::test
