#include <algorithm>
#include <bit>
#include <memory>

#include "api/borrow.h"
#include "framework/io/tensor_io.h"
#include "framework/program.h"
#include "platform/device_context_pool.h"
#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

using Level = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

nb::dlpack::dtype DlpackType(DataType type) {
  using enum nb::dlpack::dtype_code;
  constexpr nb::dlpack::dtype_code kCodes[kNumDataTypes] = {Bool,  UInt,   Int,   Int,  Int,
                                                            Float, Bfloat, Float, Float};
  return {static_cast<uint8_t>(kCodes[static_cast<int>(type)]),
          static_cast<uint8_t>(SizeOf(type) * 8), 1};
}

DataType TypeOf(const nb::ndarray<nb::c_contig>& array) {
  for (int i = 0; i < kNumDataTypes; ++i) {
    if (DlpackType(static_cast<DataType>(i)) == array.dtype()) return static_cast<DataType>(i);
  }
  Fail("a tensor cannot hold the elements of this array");
}

Place PlaceOf(const nb::ndarray<nb::c_contig>& array) {
  const int device = array.device_type();
  if (device == nb::device::cuda::value) return Place::Cuda(array.device_id());
  LODFLOW_CHECK(device == nb::device::cpu::value || device == nb::device::cuda_host::value,
                "the array is neither on the CPU nor on a CUDA GPU");
  return Place::Cpu();
}

HeldTensor Import(const nb::ndarray<nb::c_contig>& array) {
  const Dims dims = array.ndim() > 0 ? Dims(std::span(array.shape_ptr(), array.ndim())) : Dims{1};
  return {array, LoDTensor(Borrow(TypeOf(array), dims, array.data(), PlaceOf(array)))};
}

template <class Framework>
nb::ndarray<Framework> Export(const LoDTensor& tensor, nb::handle owner) {
  const std::vector<size_t> shape(tensor.dims().begin(), tensor.dims().end());
  const Place place = tensor.place();
  tensor.buffer().Expose();
  return {const_cast<std::byte*>(tensor.raw_data()),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          DlpackType(tensor.dtype()),
          place.is_host() ? nb::device::cpu::value : nb::device::cuda::value,
          place.device};
}

nb::ndarray<nb::numpy> ToNumpy(nb::pointer_and_handle<HeldTensor> self) {
  return Export<nb::numpy>(self.p->tensor, self.h);
}

// Rows that another library has. It lets go of them when its kernels are merely queued, on
// `stream`.
struct Loan {
  HeldTensor rows;
  std::optional<uintptr_t> stream;
};

void EndLoan(void* pointer) noexcept {
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
  const LoDTensor& tensor = loan->rows.tensor;
  const bool ours = !loan->rows.lender.is_valid();
  if (!loan->stream || !ours || !tensor.buffer() || tensor.place().is_host()) return;
  try {
    DeviceContextPool::ReleaseAfter(tensor.buffer(), std::bit_cast<void*>(*loan->stream));
  } catch (const std::exception& error) {
    Warn(Format("cannot wait for the stream that was given a tensor: {}", error.what()));
  }
}

// The start of DLPack's DLManagedTensorVersioned, whose flags nanobind does not let us choose.
struct VersionedHeader {
  static constexpr const char* kCapsule = "dltensor_versioned";
  static constexpr uint64_t kIsCopied = 2;

  uint32_t major_version;
  uint32_t minor_version;
  void* context;
  void (*deleter)(void*);
  uint64_t flags;
};

nb::object ToDlpack(const HeldTensor& self, std::optional<uintptr_t> stream,
                    std::optional<std::pair<int, int>> max_version, bool is_copy) {
  const nb::capsule loan(new Loan{self, stream}, EndLoan);
  const nb::object array = nb::cast(Export<nb::array_api>(self.tensor, loan));
  nb::object capsule = array.attr("__dlpack__")(nb::arg("max_version") = max_version);
  if (is_copy && PyCapsule_IsValid(capsule.ptr(), VersionedHeader::kCapsule) != 0) {
    void* header = PyCapsule_GetPointer(capsule.ptr(), VersionedHeader::kCapsule);
    static_cast<VersionedHeader*>(header)->flags |= VersionedHeader::kIsCopied;
  }
  return capsule;
}

HeldTensor WithLoD(const HeldTensor& self, const std::vector<Level>& levels, bool lengths) {
  LoD::Lists lists;
  for (const Level& level : levels) lists.emplace_back(level.data(), level.data() + level.size());
  return {self.lender, {lengths ? LoD::FromLengths(lists) : LoD::FromOffsets(lists), self.tensor}};
}

LoD::Lists Offsets(const HeldTensor& self) {
  const LoD& lod = self.tensor.lod();
  LoD::Lists lists;
  for (int i = 0; i < lod.NumLevels(); ++i) lists.emplace_back(lod[i].begin(), lod[i].end());
  return lists;
}

HeldTensor Copy(const HeldTensor& self, std::string_view place) {
  Tensor copy;
  copy.CopyFrom(self.tensor, Place::Parse(place));
  return {{}, {self.tensor.lod(), copy}};
}

HeldTensor BFloat16ToFloat32(const HeldTensor& self) {
  const std::vector<bfloat16> narrow = self.tensor.ToVector<bfloat16>();
  std::vector<float> wide(narrow.size());
  std::ranges::transform(narrow, wide.begin(), Convert<float, bfloat16>);
  return {{}, LoDTensor::FromValues(wide, self.tensor.dims(), self.tensor.lod())};
}

// Whether a run on `place` can take the tensor for `var` with no conversion.
bool Suits(const HeldTensor& self, const VarDesc& var, std::string_view place) {
  const LoDTensor& tensor = self.tensor;
  return tensor.dtype() == var.dtype && tensor.dims().rank() == var.dims.rank() &&
         (tensor.place().is_host() || tensor.place() == Place::Parse(place));
}

nb::bytes ToBytes(const HeldTensor& self) {
  std::string stream;
  WriteLoDTensor(self.tensor, stream);
  return nb::bytes(stream.data(), stream.size());
}

HeldTensor FromBytes(const nb::bytes& bytes) {
  std::string_view stream(bytes.c_str(), bytes.size());
  return {{}, ReadLoDTensor(stream)};
}

}  // namespace

void BindTensor(nb::module_& m) {
  using Self = const HeldTensor&;
  nb::class_<HeldTensor>(m, "Tensor")
      .def_static("borrow", Import, nb::arg("array").noconvert(),
                  nb::sig("def borrow(array: object) -> Tensor"))
      .def_static("from_bytes", FromBytes)
      .def_prop_ro("shape", [](Self self) { return ToSizes(self.tensor.dims()); })
      .def_prop_ro("dtype", [](Self self) { return ToString(self.tensor.dtype()); })
      .def_prop_ro("place",
                   [](Self self) {
                     const Place place = self.tensor.place();
                     return ToString(place.is_host() ? Place::Cpu() : place);
                   })
      .def_prop_ro("is_borrowed", [](Self self) { return self.lender.is_valid(); })
      .def_prop_ro("lod", Offsets)
      .def_prop_ro("num_levels", [](Self self) { return self.tensor.NumLevels(); })
      .def("num_elements", [](Self self, int level) { return self.tensor.NumElements(level); })
      .def("with_lod", WithLoD,
           nb::sig("def with_lod(self, levels: collections.abc.Sequence[object], lengths: bool, /)"
                   " -> Tensor"))
      .def("with_rows",
           [](Self self, Self rows) {
             return HeldTensor{rows.lender, {self.tensor.lod(), rows.tensor}};
           })
      .def("reshape",
           [](Self self, const Sizes& shape) {
             return HeldTensor{self.lender, {self.tensor.lod(), self.tensor.Reshape(Dims(shape))}};
           })
      .def("slice_rows",
           [](Self self, int64_t begin, int64_t end) {
             return HeldTensor{self.lender, LoDTensor(self.tensor.Slice(begin, end))};
           })
      .def("slice_levels",
           [](Self self, int begin, int end) {
             return HeldTensor{self.lender, self.tensor.SliceLevels(begin, end)};
           })
      .def("slice_in_level",
           [](Self self, int level, int64_t begin, int64_t end) {
             return HeldTensor{self.lender, self.tensor.SliceInLevel(level, begin, end)};
           })
      .def("suits", Suits)
      .def("copy", Copy, WithoutGil())
      .def("bfloat16_to_float32", BFloat16ToFloat32)
      .def("numpy", ToNumpy, nb::sig("def numpy(self) -> numpy.typing.NDArray[typing.Any]"))
      .def("dlpack", ToDlpack, nb::arg("stream").none(), nb::arg("max_version").none(),
           nb::arg("is_copy"))
      .def("to_bytes", ToBytes);
  m.def("check_lod_level", [](int levels) { LoD::Empty(levels); });
}

}  // namespace lodflow::python
