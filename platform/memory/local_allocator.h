#pragma once

#include "platform/memory/allocator.h"

namespace lodflow {

/// While it lives, HostAllocator() on this thread is `allocator`, or with null the shared one. The
/// thread's LoDs and pooled containers then take no lock that other threads use.
class LocalHostAllocator {
 public:
  explicit LocalHostAllocator(Allocator* allocator);
  LocalHostAllocator(const LocalHostAllocator&) = delete;
  LocalHostAllocator& operator=(const LocalHostAllocator&) = delete;
  ~LocalHostAllocator();

 private:
  Allocator* outer_;
};

}  // namespace lodflow
