#include "tests/random_program.h"

#include <array>

#include "tests/check.h"

namespace gtrees::test {
namespace {

// Few enough for results to fit other functions. Some share a block size; both classes occur.
constexpr std::array<size_t, 7> kSizes = {0, 4, 500, 3000, kMiB, kMiB + 4, 23 * kMiB};

}  // namespace

std::vector<Function> random_functions(Rig& rig, uint64_t seed) {
  std::mt19937_64 random(seed);
  const size_t variety = 1 + (random() % kSizes.size());
  const size_t first = random() % kSizes.size();
  const auto sizes = [&](size_t most) {
    Sizes sizes(random() % (most + 1));
    for (size_t& size : sizes) size = kSizes[(first + (random() % variety)) % kSizes.size()];
    return sizes;
  };
  std::vector<Function> functions(1 + (random() % 6));
  for (Function& function : functions) {
    const Sizes donated = sizes(2);
    const Sizes inputs = join(donated, sizes(3));
    const Sizes outputs = join(donated, sizes(3));
    function = rig.function(inputs, outputs, kSizes[random() % kSizes.size()], donated.size());
  }
  return functions;
}

void RandomProgram::run_loop() {
  std::vector<uint64_t> body(1 + (random_() % 6));
  for (uint64_t& action : body) action = random_();
  for (uint64_t repeats = 1 + (random_() % 30); repeats > 0; --repeats) {
    for (const uint64_t action : body) {
      act(action);
      if (random_() % 16 == 0) act(random_());
    }
  }
  switch (random_() % 8) {
    case 0:
      rig_.runtime.trim();
      break;
    case 1:
      rig_.runtime.release_scratch();
      break;
    case 2:
      kept_.clear();
      break;
    default:
      break;
  }
}

void RandomProgram::arrange_trouble() {
  expects_trouble_ = true;
  rig_.runtime.set_limit(random_() % 2 == 0 ? random_() % (200 * kMiB) : ShadowMemory::kCapacity);
  rig_.memory.refuse_page_after(static_cast<int>(random_() % 4));
  functions_[random_() % functions_.size()].kernel->fail_once();
}

void RandomProgram::act(uint64_t action) {
  std::minstd_rand choices(action);
  Value& variable = held_[choices() % held_.size()];
  switch (choices() % 10) {
    case 0:
    case 1:
      variable.reset();
      break;
    case 2:
      if (variable) rig_.expect_intact(*variable);
      // Reading often would leave little work pending.
      if (variable && (random_() % 8 == 0 || rig_.runtime.timeline().is_ready(*variable->cell))) {
        rig_.read(*variable);
      }
      break;
    case 3:
      kept_.push_back(variable);
      break;
    default:
      call(choices);
  }
}

void RandomProgram::call(std::minstd_rand& choices) {
  Function& function = functions_[choices() % functions_.size()];
  Values inputs;
  for (const size_t nbytes : function.subgraph->slots().input_sizes) {
    inputs.push_back(pick_input(nbytes, choices));
  }
  try {
    for (Value& output : rig_.call(function, std::move(inputs))) {
      if (choices() % 4 != 0) held_[choices() % held_.size()] = std::move(output);
    }
  } catch (const std::runtime_error&) {
    // The inputs are checked as they go out of scope: a failed call must not have changed them.
    if (!expects_trouble_) throw;
    ++failed_calls_;
  }
}

Value RandomProgram::pick_input(size_t nbytes, std::minstd_rand& choices) {
  const uint64_t kind = choices() % 8;
  const size_t start = choices();
  for (size_t i = 0; kind >= 2 && i < held_.size(); ++i) {
    Value& variable = held_[(start + i) % held_.size()];
    if (!variable || variable->nbytes != nbytes) continue;
    return kind < 5 ? std::exchange(variable, nullptr) : variable;
  }
  return kind % 2 == 0 ? rig_.on_host(nbytes) : rig_.foreign(nbytes);
}

}  // namespace gtrees::test
