// fork copies one thread. So the child would keep for ever each lock that another thread held, and
// each change that it had half made.
#pragma once

#include <mutex>

namespace lodflow {

/// A fork waits until no thread has one of these. They nest. Nothing that takes long, or that waits
/// for the caller's own code, belongs inside.
class ForkGuard {
 public:
  ForkGuard() { Enter(); }
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard() { Leave(); }

  static void Enter();
  static void Leave();
};

/// A mutex that is never held at a fork.
class Mutex {
 public:
  void lock() {
    ForkGuard::Enter();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    ForkGuard::Leave();
  }

 private:
  std::mutex mutex_;
};

/// How many forks lie between this process and the one that loaded lodflow.
int ForkDepth();

}  // namespace lodflow
