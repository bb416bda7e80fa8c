// A thread's current GPU is a setting of the driver, which every CUDA runtime in the process
// follows, PyTorch's too. So lodflow puts back what it finds.
#pragma once

namespace lodflow::cuda {

/// Makes `device` the thread's GPU. Returns the driver's context that it had, which may be null.
void* SelectDevice(int device);
void RestoreContext(void* context) noexcept;

/// Both, around a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : previous_(SelectDevice(device)) {}
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { RestoreContext(previous_); }

 private:
  void* previous_;
};

}  // namespace lodflow::cuda
