#include "cuda/complete_copies.h"

#include <map>
#include <mutex>

namespace gtrees::cuda {
namespace {

struct Holders {
  int count = 0;
  unsigned int flags_before = 0;
};

std::mutex holders_mutex;

// It is never destroyed, as a daemon thread may still be in a call at exit.
Holders& holders_of(CUcontext context) {
  static auto* const kHolders = new std::map<CUcontext, Holders>();
  return (*kHolders)[context];
}

}  // namespace

CompleteCopies::CompleteCopies(CUcontext context) : context_(context) {
  const ContextScope scope(context_);
  const std::scoped_lock lock(holders_mutex);
  Holders& holders = holders_of(context_);
  if (holders.count == 0) {
    GTREES_CU(cuCtxGetFlags, &holders.flags_before);
    GTREES_CU(cuCtxSetFlags, holders.flags_before | CU_CTX_SYNC_MEMOPS);
  }
  ++holders.count;
}

// The constructor has loaded the driver and added the entry, so nothing here throws.
CompleteCopies::~CompleteCopies() {  // NOLINT(bugprone-exception-escape)
  const ContextScope scope(context_);
  const std::scoped_lock lock(holders_mutex);
  Holders& holders = holders_of(context_);
  if (--holders.count == 0) driver().cuCtxSetFlags(holders.flags_before);
}

}  // namespace gtrees::cuda
