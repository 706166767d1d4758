#include "tests/rig.h"

#include "tests/check.h"

namespace gtrees::test {
namespace {

constexpr size_t kForeignSpan = size_t{1} << 44;

}  // namespace

Array::~Array() {
  if (address != 0) rig.expect_intact(*this);
  if (cell) rig.live_bytes_ -= block_size(nbytes);
}

Rig::Rig(uint64_t seed)
    : queue(memory, seed), runtime(memory, queue), foreign_base_(memory.reserve(kForeignSpan)) {
  memory.map(foreign_base_, kForeignSpan);
  runtime.set_poison(true);
}

Function Rig::function(Sizes inputs, Sizes outputs, size_t scratch, size_t donated) {
  Slots slots{.input_sizes = std::move(inputs),
              .output_sizes = std::move(outputs),
              .scratch_size = scratch};
  for (size_t i = 0; i < slots.output_sizes.size(); ++i) {
    slots.aliases.push_back(i < donated ? static_cast<int>(i) : kNoInput);
  }
  const auto kernel = std::make_shared<Kernel>(memory, queue, slots);
  return {kernel, std::make_unique<Subgraph>(slots, kernel, kMaxRecordings)};
}

Value Rig::on_host(size_t nbytes) { return std::make_shared<Array>(*this, nbytes, next_tag_++); }

Value Rig::foreign(size_t nbytes) {
  Value value = on_host(nbytes);
  value->address = foreign_base_ + foreign_bytes_.fetch_add(block_size(nbytes));
  memory.write(value->address, nbytes, value->tag);
  return value;
}

Values Rig::foreign(const Sizes& sizes) {
  Values values;
  for (const size_t nbytes : sizes) values.push_back(foreign(nbytes));
  return values;
}

Values Rig::call(Function& function, Values&& inputs) {
  const Slots& slots = function.subgraph->slots();
  CHECK_EQ(inputs.size(), slots.input_sizes.size());
  Call call{.pool = function.pool};
  std::vector<Tag> tags(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Array& array = *inputs[i];
    CHECK_EQ(array.nbytes, slots.input_sizes[i]);
    tags[i] = array.tag;
    Input& input = call.inputs.emplace_back();
    input.on_host = array.address == 0;
    input.address = input.on_host ? reinterpret_cast<Address>(&tags[i]) : array.address;
    if (array.cell) input.cell = hold(array.cell.get());
  }
  for (const int alias : slots.aliases) {
    if (alias == kNoInput || !inputs[alias]->cell) continue;
    call.inputs[alias].handed_on = inputs[alias].use_count() == 1;
  }
  const Outcome outcome = runtime.launch(*function.subgraph, call);

  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!call.inputs[i].handed_on) continue;
    inputs[i]->address = 0;
    inputs[i].reset();
  }
  Values outputs;
  for (const Tag tag : function.kernel->compute(tags)) {
    const size_t i = outputs.size();
    Array& array =
        *outputs.emplace_back(std::make_shared<Array>(*this, slots.output_sizes[i], tag));
    array.cell = std::move(call.outputs[i]);
    array.address = array.cell->block.address;
    live_bytes_ += block_size(array.nbytes);
  }
  count(outcome);
  inputs.clear();
  return outputs;
}

void Rig::read(const Array& array) {
  Tag tag = kGarbage;
  runtime.timeline().read(&tag, *array.cell);
  CHECK_EQ(tag, array.tag);
}

void Rig::expect_intact(const Array& array) {
  queue.push([this, address = array.address, nbytes = array.nbytes, tag = array.tag] {
    if (memory.read(address, nbytes) == tag) return;
    memory.report(text("a held value of ", nbytes, " bytes is not what it should be"));
  });
}

void Rig::verify() {
  queue.wait();
  memory.verify();
}

Counts Rig::counts() {
  const std::scoped_lock lock(mutex_);
  return counts_;
}

Counts Rig::take_counts() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(counts_, {});
}

void Rig::count(const Outcome& outcome) {
  const std::scoped_lock lock(mutex_);
  peak_live_bytes_ = std::max<size_t>(peak_live_bytes_, live_bytes_);
  ++counts_.calls;
  counts_.recordings += outcome.recorded ? 1 : 0;
  counts_.restores += outcome.restored ? 1 : 0;
  counts_.repoints += outcome.repointed_slots != 0 ? 1 : 0;
  counts_.repointed_slots += outcome.repointed_slots;
}

}  // namespace gtrees::test
