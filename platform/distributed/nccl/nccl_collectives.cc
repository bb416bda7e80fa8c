// liblodflow_nccl.so
#include <nccl.h>

#include <utility>
#include <vector>

#include "platform/cuda/check.h"
#include "platform/device_context_pool.h"
#include "platform/distributed/collectives.h"

namespace lodflow {
namespace {

void Check(ncclResult_t status, const char* what) {
  LODFLOW_CHECK(status == ncclSuccess, "NCCL failed to {}: {}; {}", what,
                ncclGetErrorString(status), ncclGetLastError(nullptr));
}

ncclDataType_t TypeOf(DataType type) {
  if (IsFloat(type)) return type == DataType::kFloat32 ? ncclFloat32 : ncclFloat64;
  return type == DataType::kInt32 ? ncclInt32 : ncclInt64;
}

// A rank has one GPU. Null once the network has failed.
ncclComm_t communicator = nullptr;

// A collective that the network has failed never ends, and only this call tells of it. Aborting
// ends its kernel.
void CheckNetwork() {
  if (communicator == nullptr) return;
  ncclResult_t status = ncclSuccess;
  Check(ncclCommGetAsyncError(communicator, &status), "ask after its exchanges");
  if (status == ncclSuccess || status == ncclInProgress) return;
  ncclCommAbort(std::exchange(communicator, nullptr));
  Check(status, "finish an exchange");
}

// The stream on which to queue an exchange, which the device's waits then watch.
cudaStream_t StreamOf(DeviceContext& device) {
  LODFLOW_CHECK(communicator != nullptr, "the connection between the GPUs has failed");
  device.watchdog = CheckNetwork;
  return static_cast<cudaStream_t>(device.stream());
}

class NcclCollectives final : public Collectives {
 public:
  NcclCollectives(const Launch& launch, DeviceContext& gpu) {
    const DeviceGuard guard(gpu);
    ncclUniqueId id = {};
    if (launch.rank == 0) Check(ncclGetUniqueId(&id), "start");
    launch.host->Broadcast(DeviceContextPool::Get(Place::Cpu()), &id, sizeof id, 0);
    Check(ncclCommInitRank(&communicator, launch.size, id, launch.rank), "connect the GPUs");
    CheckCuda(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking), "create a stream");
    CheckCuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
  }

 private:
  void Sum(DeviceContext& device, DataType type, void* data, int64_t count) override {
    SumOn(StreamOf(device), type, data, count);
  }

  void StartSum(DeviceContext& device, DataType type, Buffer data, int64_t count) override {
    Order(StreamOf(device), aside_);
    SumOn(aside_, type, summed_.emplace_back(std::move(data)).data(), count);
  }

  void FinishSums(DeviceContext& device) override {
    Order(aside_, StreamOf(device));
    summed_.clear();
  }

  void Broadcast(DeviceContext& device, void* data, int64_t bytes, int root) override {
    if (bytes == 0) return;
    Check(ncclBroadcast(data, data, bytes, ncclInt8, root, communicator, StreamOf(device)),
          "broadcast");
  }

  // ncclAllGather takes only parts of one size.
  void Gather(DeviceContext& device, std::byte* all, std::span<const int64_t> offsets) override {
    Check(ncclGroupStart(), "gather");
    for (int r = 0; r + 1 < std::ssize(offsets); ++r)
      Broadcast(device, all + offsets[r], offsets[r + 1] - offsets[r], r);
    Check(ncclGroupEnd(), "gather");
  }

  static void SumOn(cudaStream_t stream, DataType type, void* data, int64_t count) {
    Check(ncclAllReduce(data, data, count, TypeOf(type), ncclSum, communicator, stream), "sum");
  }

  // What is queued on `later` from now on waits for what `earlier` has so far.
  void Order(cudaStream_t earlier, cudaStream_t later) {
    CheckCuda(cudaEventRecord(event_, earlier), "record an event");
    CheckCuda(cudaStreamWaitEvent(later, event_), "wait for an event");
  }

  cudaStream_t aside_ = nullptr;
  cudaEvent_t event_ = nullptr;
  std::vector<Buffer> summed_;  // Their allocator knows nothing of `aside_`.
};

std::unique_ptr<Collectives> Connect(const Launch& launch, DeviceContext& gpu) {
  return std::make_unique<NcclCollectives>(launch, gpu);
}

const bool registered = SetNcclBackend(Connect);

}  // namespace
}  // namespace lodflow
