#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>

#include "platform/support/fork.h"

namespace lodflow {

/// A shared mutex in which whoever waits holds back those who come later. std::shared_mutex lets
/// readers pass a waiting writer, for ever if they keep overlapping.
///
/// It may be held for long, so a fork does not wait for it. The child finds it free.
class FairSharedMutex {
 public:
  void lock() {
    ForgetParent();
    const std::lock_guard first_in_line(door_);
    room_.lock();
  }
  void lock_shared() {
    ForgetParent();
    const std::lock_guard first_in_line(door_);
    room_.lock_shared();
  }
  void unlock() { room_.unlock(); }
  void unlock_shared() { room_.unlock_shared(); }

 private:
  void ForgetParent() {
    if (fork_depth_ == ForkDepth()) return;
    const std::lock_guard lock(renewal_);
    if (fork_depth_ == ForkDepth()) return;
    std::construct_at(&door_);
    std::construct_at(&room_);
    fork_depth_ = ForkDepth();
  }

  std::mutex door_;
  std::shared_mutex room_;
  Mutex renewal_;
  std::atomic<int> fork_depth_ = ForkDepth();
};

}  // namespace lodflow
