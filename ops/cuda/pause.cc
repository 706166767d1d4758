#include "cuda/pause.h"

#include <chrono>
#include <future>
#include <mutex>
#include <optional>
#include <thread>

namespace gtrees::cuda {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestPause = 250ms;
// A thread that has just let go of Python's lock to synchronize needs a moment to reach the driver.
// A call that is already waiting there does no harm.
constexpr auto kHeadStart = 200us;

std::mutex mutex;
// These are guarded by mutex. The promise exists during a pause, and destroying it ends the pause.
Locker with_lock = nullptr;
std::optional<std::promise<void>> ending;

}  // namespace

void set_locker(Locker locker) {
  const std::scoped_lock lock(mutex);
  with_lock = locker;
}

void begin_pause() {
  std::promise<void> holding;
  const std::future<void> held = holding.get_future();
  {
    const std::scoped_lock lock(mutex);
    if (ending) return;
    std::thread([locker = with_lock, holding = std::move(holding),
                 ended = ending.emplace().get_future()]() mutable {
      locker([&] {
        holding.set_value();
        ended.wait_for(kLongestPause);
      });
    }).detach();
  }
  held.wait_for(kLongestPause);
  std::this_thread::sleep_for(kHeadStart);
}

void end_pause() noexcept {
  const std::scoped_lock lock(mutex);
  ending.reset();
}

}  // namespace gtrees::cuda
