// Keeps the numbers that launches were given on the device. An upload takes longer than a tiny
// launch, and most numbers, such as a rate or an index, are the same as last time. Not thread-safe.
#pragma once

#include <array>
#include <cstring>
#include <span>

#include "core/backend.h"

namespace gtrees {

// Each subgraph has a row of blocks, whose addresses never change. The table says what each block
// will hold once the queue has run, so subgraphs that share a row only upload more often.
class Scalars {
 public:
  static constexpr size_t kLargest = sizeof(uint64_t);
  static constexpr size_t kPerRow = 8;
  static constexpr size_t kRows = 512;
  static constexpr size_t kBytes = kRows * kPerRow * kBlockUnit;

  explicit Scalars(Queue& queue) : queue_(queue), base_(queue.memory_for_scalars()) {}

  // Returns 0 if the queue has no memory for scalars.
  Address row_of(uint64_t producer) const {
    return base_ == 0 ? 0 : base_ + ((producer % kRows) * kPerRow * kBlockUnit);
  }

  // Takes uploads to blocks of one row. They are one copy, so all are made if one is needed.
  void upload(std::span<const Upload> uploads) {
    // Each source is read once, as another thread may be changing it.
    std::array<Content, kPerRow> wanted;
    std::array<Upload, kPerRow> steady{};
    bool are_there = true;
    for (size_t i = 0; i < uploads.size(); ++i) {
      wanted[i] = content_of(uploads[i]);
      steady[i] = {uploads[i].to, &wanted[i].bits, uploads[i].nbytes};
      are_there &= content_at(uploads[i].to) == wanted[i];
    }
    if (are_there) return;
    // If the upload throws, the blocks may hold anything.
    for (const Upload& upload : uploads) content_at(upload.to) = {};
    queue_.upload({steady.data(), uploads.size()});
    for (size_t i = 0; i < uploads.size(); ++i) content_at(uploads[i].to) = wanted[i];
  }

 private:
  struct Content {
    uint64_t bits = 0;
    size_t nbytes = 0;  // 0 if it is not known.

    bool operator==(const Content&) const = default;
  };

  static Content content_of(const Upload& upload) {
    Content content{.nbytes = upload.nbytes};
    std::memcpy(&content.bits, upload.from, upload.nbytes);
    return content;
  }
  Content& content_at(Address address) { return contents_[(address - base_) / kBlockUnit]; }

  Queue& queue_;
  const Address base_;
  std::array<Content, kRows * kPerRow> contents_{};
};

}  // namespace gtrees
