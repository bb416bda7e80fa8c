// liblodflow_mpi.so
#include <mpi.h>

#include <array>
#include <climits>
#include <vector>

#include "platform/distributed/collectives.h"
#include "platform/error.h"
#include "platform/memory/pooled.h"

namespace lodflow {
namespace {

// A copy of MPI_COMM_WORLD, so that the program may use MPI itself.
MPI_Comm world = MPI_COMM_NULL;

void Check(int status, const char* what) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  Fail("MPI failed to {}: {}", what, text.data());
}

int Count(int64_t count) {
  LODFLOW_CHECK(count <= INT_MAX, "MPI exchanges up to {} items at once, not {}", INT_MAX, count);
  return static_cast<int>(count);
}

MPI_Datatype TypeOf(DataType type) {
  if (IsFloat(type)) return type == DataType::kFloat32 ? MPI_FLOAT : MPI_DOUBLE;
  return type == DataType::kInt32 ? MPI_INT32_T : MPI_INT64_T;
}

class MpiCollectives final : public Collectives {
  void Sum(DeviceContext& /*device*/, DataType type, void* data, int64_t count) override {
    Check(MPI_Allreduce(MPI_IN_PLACE, data, Count(count), TypeOf(type), MPI_SUM, world), "sum");
  }

  void StartSum(DeviceContext& /*device*/, DataType type, Buffer data, int64_t count) override {
    Check(MPI_Iallreduce(MPI_IN_PLACE, summed_.emplace_back(std::move(data)).data(), Count(count),
                         TypeOf(type), MPI_SUM, world, &requests_.emplace_back()),
          "start a sum");
    // Open MPI moves earlier sums on only while it is called.
    int done = 0;
    Check(MPI_Testall(Count(std::ssize(requests_)), requests_.data(), &done, MPI_STATUSES_IGNORE),
          "sum");
  }

  void FinishSums(DeviceContext& /*device*/) override {
    Check(MPI_Waitall(Count(std::ssize(requests_)), requests_.data(), MPI_STATUSES_IGNORE), "sum");
    requests_.clear();
    summed_.clear();
  }

  void Broadcast(DeviceContext& /*device*/, void* data, int64_t bytes, int root) override {
    for (int64_t done = 0; done < bytes; done += INT_MAX) {
      const int piece = Count(std::min<int64_t>(bytes - done, INT_MAX));
      Check(MPI_Bcast(static_cast<std::byte*>(data) + done, piece, MPI_BYTE, root, world),
            "broadcast");
    }
  }

  void Gather(DeviceContext& device, std::byte* all, std::span<const int64_t> offsets) override {
    if (offsets.back() == 0) return;
    if (offsets.back() > INT_MAX) {
      for (int r = 0; r + 1 < std::ssize(offsets); ++r)
        Broadcast(device, all + offsets[r], offsets[r + 1] - offsets[r], r);
      return;
    }
    const PooledVector<int> starts(offsets.begin(), offsets.end());
    PooledVector<int> sizes;
    for (size_t r = 1; r < starts.size(); ++r) sizes.push_back(starts[r] - starts[r - 1]);
    Check(MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_BYTE, all, sizes.data(), starts.data(), MPI_BYTE,
                         world),
          "gather");
  }

  std::vector<MPI_Request> requests_;
  std::vector<Buffer> summed_;
};

void Finish() { MPI_Finalize(); }

void Abort(int status) { MPI_Abort(world, status); }

Launch Join() {
  int initialized = 0;
  MPI_Initialized(&initialized);
  LODFLOW_CHECK(initialized == 0,
                "the program has started MPI itself; create the distributed model first, since "
                "lodflow must be the one to end it");
  int threads = 0;
  Check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &threads), "start");
  LODFLOW_CHECK(threads >= MPI_THREAD_SERIALIZED,
                "this MPI lets only one thread call it; lodflow needs MPI_THREAD_SERIALIZED");
  Check(MPI_Comm_dup(MPI_COMM_WORLD, &world), "start");
  MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);

  Launch launch = {.host = std::make_unique<MpiCollectives>(), .finish = Finish, .abort = Abort};
  MPI_Comm_rank(world, &launch.rank);
  MPI_Comm_size(world, &launch.size);
  MPI_Comm machine = MPI_COMM_NULL;
  Check(MPI_Comm_split_type(world, MPI_COMM_TYPE_SHARED, launch.rank, MPI_INFO_NULL, &machine),
        "find the ranks of this machine");
  MPI_Comm_rank(machine, &launch.local_rank);
  MPI_Comm_size(machine, &launch.local_size);
  launch.first_local = launch.rank;
  Check(MPI_Bcast(&launch.first_local, 1, MPI_INT, 0, machine), "find the ranks of this machine");
  MPI_Comm_free(&machine);
  return launch;
}

const bool registered = SetMpiBackend(Join);

}  // namespace
}  // namespace lodflow
