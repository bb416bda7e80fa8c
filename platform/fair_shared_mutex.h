#pragma once

#include <mutex>
#include <shared_mutex>

namespace lodflow {

/// A shared mutex in which whoever waits holds back those who come later. std::shared_mutex lets
/// readers pass a waiting writer, for ever if they keep overlapping.
class FairSharedMutex {
 public:
  void lock() {
    const std::lock_guard first_in_line(door_);
    room_.lock();
  }
  void lock_shared() {
    const std::lock_guard first_in_line(door_);
    room_.lock_shared();
  }
  void unlock() { room_.unlock(); }
  void unlock_shared() { room_.unlock_shared(); }

 private:
  std::mutex door_;
  std::shared_mutex room_;
};

}  // namespace lodflow
