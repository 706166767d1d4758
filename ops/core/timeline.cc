#include "core/timeline.h"

#include <algorithm>
#include <vector>

namespace gtrees {
namespace {

// A GPU's stream holds about as many launches, so older marks have passed.
constexpr size_t kMaxMarks = 1024;

}  // namespace

void Timeline::mark() noexcept try {
  // It is read first, so that the fence comes after all the work that it counts.
  const uint64_t position = queued_;
  if (position <= marked_ || position <= finished_) return;
  Mark made{position, queue_.fence()};
  Mark oldest;
  const std::scoped_lock lock(mutex_);
  if (position <= marked_ || position <= finished_) return;
  marks_.push_back(std::move(made));
  marked_ = position;
  if (marks_.size() <= kMaxMarks) return;
  oldest = std::move(marks_.front());
  marks_.pop_front();
} catch (...) {  // NOLINT(bugprone-empty-catch)
  // A launch that has been queued must not throw. If the device has failed, the read will say so.
}

void Timeline::read(void* to, const Cell& cell) {
  const auto [address, nbytes] = cell.block;
  if (has_finished(cell.stamp)) {
    queue_.download_finished(to, address, nbytes);
  } else if (wait_for_mark(cell.stamp)) {
    queue_.download_finished(to, address, nbytes);
    if (!queue_.idle()) keep_marking(cell.stamp);
  } else {
    const uint64_t position = queued_;
    queue_.download(to, address, nbytes);
    // An empty download does not wait.
    if (nbytes != 0) finish(position);
  }
}

void Timeline::wait(const Cell& cell) {
  if (has_finished(cell.stamp)) return;
  if (!wait_for_mark(cell.stamp)) {
    wait_for_all();
  } else if (is_late(cell.stamp) && !queue_.idle()) {
    keep_marking(cell.stamp);
  }
}

bool Timeline::is_ready(const Cell& cell) {
  if (has_finished(cell.stamp)) return true;
  if (is_late(cell.stamp)) keep_marking(cell.stamp);
  const uint64_t position = queued_;
  const Mark next = mark_after(cell.stamp);
  if (next.fence ? next.fence->passed() : queue_.idle()) {
    finish(next.fence ? next.position : position);
    return true;
  }
  // A busy queue may never be idle, so the next question needs a mark.
  if (!next.fence) mark();
  return false;
}

void Timeline::expect_read(const Cell& cell) {
  if (!has_finished(cell.stamp) && !mark_after(cell.stamp).fence) mark();
}

void Timeline::wait_for_all() {
  const uint64_t position = queued_;
  queue_.wait();
  finish(position);
}

// Returns the first mark that covers the stamp, if any. If a later launch is in the way, it asks
// for marks on trial.
Timeline::Mark Timeline::mark_after(Stamp stamp) {
  Mark found;
  if (stamp.position <= marked_) {
    const std::scoped_lock lock(mutex_);
    const auto next = std::ranges::lower_bound(marks_, stamp.position, {}, &Mark::position);
    if (next != marks_.end()) found = *next;
  }
  if (found.position != stamp.position && is_late(stamp) && countdown(stamp.producer) <= 0) {
    keep_marking(stamp);
  }
  return found;
}

bool Timeline::wait_for_mark(Stamp stamp) {
  const Mark next = mark_after(stamp);
  if (!next.fence) return false;
  next.fence->wait();
  finish(next.position);
  return true;
}

void Timeline::finish(uint64_t position) {
  std::vector<Mark> passed;
  const std::scoped_lock lock(mutex_);
  if (position > finished_) finished_ = position;
  for (; !marks_.empty() && marks_.front().position <= position; marks_.pop_front()) {
    passed.push_back(std::move(marks_.front()));
  }
}

}  // namespace gtrees
