#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "platform/activation.h"
#include "platform/data_type.h"
#include "platform/host_device.h"
#include "platform/memory/allocator.h"
#include "platform/place.h"
#include "platform/precision.h"

namespace lodflow {

/// One range of bytes to copy. A null `from` writes zeros.
struct CopyRange {
  std::byte* to;
  const std::byte* from;
  int64_t bytes;
};

/// `rows` ranges of `bytes` each, a pitch apart on either side.
struct StridedCopy {
  std::byte* to;
  int64_t to_pitch;
  const std::byte* from;
  int64_t from_pitch;
  int64_t bytes;
  int64_t rows;
};

/// A tensor seen as [outer, count, inner], around one axis.
struct AxisSplit {
  int64_t outer;
  int64_t count;
  int64_t inner;
};

/// A GEMM: c[m, n] = a[m, k] · b[k, n], all row-major. A transposed operand is stored with its two
/// sizes exchanged.
struct Product {
  /// The storage type of all the matrices and of the bias.
  DataType type;
  int64_t m, n, k;
  const void* a;
  bool transpose_a;
  const void* b;
  bool transpose_b;
  void* c;
  /// The memory that holds `b`, if it is worth keeping `b` packed for later GEMMs.
  const Buffer* weights = nullptr;

  /// Whether the result is added to what `c` holds.
  bool accumulate = false;
  /// The elements from one stored row to the next; 0 if the rows follow each other.
  int64_t a_pitch = 0, b_pitch = 0, c_pitch = 0;
  /// Several GEMMs of one shape, whose operands are so many elements apart.
  struct {
    int64_t count = 1;
    int64_t a = 0, b = 0, c = 0;
  } batch;
  /// The epilogue: n values are added to each row, if given, and the activation is applied.
  const void* bias = nullptr;
  Activation activation = Activation::kIdentity;
  /// If unset, it is the context's for `type`.
  std::optional<Precision> precision;

  /// The same GEMM with no pitch left at 0.
  Product WithPitches() const {
    Product p = *this;
    if (a_pitch == 0) p.a_pitch = transpose_a ? m : k;
    if (b_pitch == 0) p.b_pitch = transpose_b ? k : n;
    if (c_pitch == 0) p.c_pitch = n;
    return p;
  }
};

/// `count` rows, each meant for the row of a table that its id names.
struct RowScatter {
  DataType type;
  const int64_t* ids;
  const void* rows;
  int64_t count;
  int64_t width;
  int64_t height;
  int64_t skip = -1;

  /// Rows with other ids are left out.
  LODFLOW_HOST_DEVICE bool Takes(int64_t id) const { return id >= 0 && id < height && id != skip; }
};

/// A queue of work on one device, its memory, and the primitives that need no operator-specific
/// code. On a GPU, calls return before the work is done, and run in order. Memory from
/// `allocator()` may be freed while work on it is queued, since only this queue can reuse it.
class DeviceContext {
 public:
  explicit DeviceContext(const Allocator::System& memory)
      : place_(memory.place), allocator_(memory) {}
  virtual ~DeviceContext() = default;

  Place place() const { return place_; }
  Allocator& allocator() { return allocator_; }
  /// The cudaStream_t, on a GPU.
  void* stream() const { return stream_; }

  /// From now on, a GPU's work goes to this cudaStream_t of a caller's.
  virtual void UseStream(void* /*stream*/) {}
  bool has_callers_stream() const { return has_callers_stream_; }
  /// Lets float32 GEMMs on a GPU convert their operands to this type.
  void AllowOperands(OperandType type) {
    if (!place_.is_host()) float32_.operand = type;
  }
  /// How this context multiplies tensors of a floating-point type.
  Precision PrecisionOf(DataType storage) const {
    return storage == DataType::kFloat32 ? float32_ : Precision::Of(storage);
  }
  /// The GEMM's own precision, if it has one. That may differ from the context's in the operand.
  Precision PrecisionOf(const Product& gemm) const {
    const Precision usual = PrecisionOf(gemm.type);
    const Precision given = gemm.precision.value_or(usual);
    LODFLOW_CHECK(given.storage == usual.storage && given.accumulator == usual.accumulator,
                  "a GEMM of {} cannot store {} and accumulate in {}", gemm.type, given.storage,
                  given.accumulator);
    return given;
  }

  /// Returns when all queued work is done.
  virtual void Wait() {}
  /// In place of Wait: returns at once, and keeps `in_use` and the sources of uploads until the
  /// work that is queued now is done.
  virtual void ReleaseWhenDone(std::span<const Buffer> /*in_use*/) {}

  /// Copies between this device and any place. Host memory at `from` is free on return; what lands
  /// at `to` is there after Wait.
  virtual void Copy(void* to, Place to_place, const void* from, Place from_place,
                    int64_t bytes) = 0;
  virtual void CopyRanges(std::span<const CopyRange> ranges) = 0;
  virtual void CopyStrided(const StridedCopy& copy) = 0;
  /// Repeats the host value `element`, of type `type`.
  virtual void Fill(DataType type, void* to, int64_t count, const void* element) = 0;

  void Zero(void* to, int64_t bytes) {
    const CopyRange zeros = {static_cast<std::byte*>(to), nullptr, bytes};
    if (bytes > 0) CopyRanges({&zeros, 1});
  }

  /// out = a + b. `out` may be either of them.
  virtual void Add(DataType type, const void* a, const void* b, void* out, int64_t count) = 0;
  /// out[outer, inner] = scale × the sum of in[outer, count, inner] over `count`, in a fixed order.
  virtual void SumAxis(DataType type, const void* in, AxisSplit axis, double scale, void* out) = 0;
  virtual void Multiply(const Product& gemm) = 0;
  /// table[ids[i]] += rows[i]. Equal ids are added in their order.
  virtual void AddRows(const RowScatter& scatter, void* table) = 0;
  /// Writes `count` ids and rows: each id once with the sum of its rows, and else -1 and zeros.
  virtual void MergeRows(const RowScatter& scatter, int64_t* ids, void* rows) = 0;

  int threads = 1;  ///< For work on the CPU.
  /// If set, Wait keeps calling it. It throws if the queued work will never end.
  void (*watchdog)() = nullptr;

 protected:
  void* stream_ = nullptr;
  bool has_callers_stream_ = false;

 private:
  friend class DeviceGuard;
  /// Makes this the calling thread's device, and returns what Deactivate needs to undo that.
  virtual void* Activate() { return nullptr; }
  virtual void Deactivate(void* /*previous*/) noexcept {}

  Place place_;
  Allocator allocator_;
  Precision float32_;
};

/// While it lives, this is the calling thread's device. Other libraries follow the same setting, so
/// the thread then gets back the one that it had.
class DeviceGuard {
 public:
  explicit DeviceGuard(DeviceContext& device) : device_(device), previous_(device.Activate()) {}
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() { device_.Deactivate(previous_); }

 private:
  DeviceContext& device_;
  void* previous_;
};

}  // namespace lodflow
