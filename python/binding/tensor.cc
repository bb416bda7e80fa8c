#include <algorithm>
#include <bit>
#include <memory>

#include "framework/io/tensor_io.h"
#include "framework/program.h"
#include "platform/device_context_pool.h"
#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

nb::dlpack::dtype DlpackType(DataType type) {
  using enum nb::dlpack::dtype_code;
  constexpr nb::dlpack::dtype_code kCodes[kNumDataTypes] = {Bool,  UInt,   Int,   Int,  Int,
                                                            Float, Bfloat, Float, Float};
  return {static_cast<uint8_t>(kCodes[static_cast<int>(type)]),
          static_cast<uint8_t>(SizeOf(type) * 8), 1};
}

Place PlaceOf(const nb::ndarray<nb::c_contig>& array) {
  const int device = array.device_type();
  if (device == nb::device::cuda::value) return Place::Cuda(array.device_id());
  LODFLOW_CHECK(device == nb::device::cpu::value || device == nb::device::cuda_host::value,
                "the array is neither on the CPU nor on a CUDA GPU");
  return Place::Cpu();
}

template <class Array>
LoDTensor Borrow(const Array& array, Place place, std::function<void()> deleter) {
  const Dims dims = array.ndim() > 0 ? Dims(std::span(array.shape_ptr(), array.ndim())) : Dims{1};
  LODFLOW_CHECK(TypeOf(array.dtype()), "a tensor cannot hold the elements of this array");
  Tensor tensor(*TypeOf(array.dtype()), dims);
  if (tensor.numel() == 0) {  // An empty array may have no address.
    tensor.Allocate(DeviceContextPool::AllocatorOf(place));
    return LoDTensor(tensor);
  }
  const Buffer memory = Buffer::External(array.data(), tensor.bytes(), place, std::move(deleter));
  return LoDTensor(Tensor(tensor.dtype(), dims, memory));
}

LoDTensor Import(const nb::ndarray<nb::c_contig>& array) {
  // The deleter holds a reference to the array, and has nothing else to do.
  return Borrow(array, PlaceOf(array), [array] {});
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

nb::ndarray<nb::numpy> AsNumpy(nb::pointer_and_handle<LoDTensor> self) {
  return Export<nb::numpy>(*self.p, self.h);
}

// Rows that another library has. It lets go of them when its kernels are merely queued, on
// `stream`.
struct ExportedRows {
  LoDTensor rows;
  std::optional<uintptr_t> stream;
};

void ReleaseExport(void* pointer) noexcept {
  const std::unique_ptr<ExportedRows> exported(static_cast<ExportedRows*>(pointer));
  const LoDTensor& tensor = exported->rows;
  if (!exported->stream || !tensor.buffer() || tensor.buffer().is_external() ||
      tensor.place().is_host())
    return;
  try {
    DeviceContextPool::ReleaseAfter(tensor.buffer(), std::bit_cast<void*>(*exported->stream));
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

LoDTensor WithLoD(const LoDTensor& self, const std::vector<Level>& levels, bool lengths) {
  LoD::Lists lists;
  for (const Level& level : levels) lists.emplace_back(level.data(), level.data() + level.size());
  return {lengths ? LoD::FromLengths(lists) : LoD::FromOffsets(lists), self};
}

LoDTensor Copy(const LoDTensor& self, std::string_view place) {
  Tensor copy;
  copy.CopyFrom(self, Place::Parse(place));
  return {self.lod(), copy};
}

LoDTensor BFloat16ToFloat32(const LoDTensor& self) {
  const std::vector<bfloat16> narrow = self.ToVector<bfloat16>();
  std::vector<float> wide(narrow.size());
  std::ranges::transform(narrow, wide.begin(), Convert<float, bfloat16>);
  return LoDTensor::FromValues(wide, self.dims(), self.lod());
}

// Whether a run on `place` can take the tensor for `var` with no conversion.
bool Suits(const LoDTensor& tensor, const VarDesc& var, std::string_view place) {
  return tensor.dtype() == var.dtype && tensor.dims().rank() == var.dims.rank() &&
         (tensor.place().is_host() || tensor.place() == Place::Parse(place));
}

nb::bytes ToBytes(const LoDTensor& self) {
  std::string stream;
  WriteLoDTensor(self, stream);
  return nb::bytes(stream.data(), stream.size());
}

LoDTensor FromBytes(const nb::bytes& bytes) {
  std::string_view stream(bytes.c_str(), bytes.size());
  return ReadLoDTensor(stream);
}

}  // namespace

std::optional<DataType> TypeOf(nb::dlpack::dtype type) {
  for (int i = 0; i < kNumDataTypes; ++i) {
    if (DlpackType(static_cast<DataType>(i)) == type) return static_cast<DataType>(i);
  }
  return std::nullopt;
}

nb::object ToDlpack(const LoDTensor& self, std::optional<uintptr_t> stream,
                    std::optional<std::pair<int, int>> max_version, bool is_copy) {
  const nb::capsule exported(new ExportedRows{self, stream}, ReleaseExport);
  const nb::object array = nb::cast(Export<nb::array_api>(self, exported));
  nb::object capsule = array.attr("__dlpack__")(nb::arg("max_version") = max_version);
  if (is_copy && PyCapsule_IsValid(capsule.ptr(), VersionedHeader::kCapsule) != 0) {
    void* header = PyCapsule_GetPointer(capsule.ptr(), VersionedHeader::kCapsule);
    static_cast<VersionedHeader*>(header)->flags |= VersionedHeader::kIsCopied;
  }
  return capsule;
}

LoDTensor ViewOf(const ReadOnlyArray& array) {
  if (!TypeOf(array.dtype()) || std::bit_cast<uintptr_t>(array.data()) % array.itemsize() != 0)
    throw nb::type_error("a tensor cannot be a view of this array");
  return Borrow(array, Place::Cpu(), {});
}

nb::object ToNumpy(LoDTensor rows) {
  auto* exported = new ExportedRows{std::move(rows)};
  return nb::cast(Export<nb::numpy>(exported->rows, nb::capsule(exported, ReleaseExport)));
}

LoD::Lists ToLists(const LoD& lod) {
  LoD::Lists lists;
  for (int i = 0; i < lod.NumLevels(); ++i) lists.emplace_back(lod[i].begin(), lod[i].end());
  return lists;
}

// Python never changes a tensor.
void BindTensor(nb::module_& m) {
  using Self = const LoDTensor&;
  nb::class_<LoDTensor>(m, "Tensor")
      .def_static("borrow", Import, nb::arg("array").noconvert(),
                  nb::sig("def borrow(array: object) -> Tensor"))
      .def_static("from_bytes", FromBytes)
      .def_prop_ro("shape", [](Self self) { return ToSizes(self.dims()); })
      .def_prop_ro("dtype", [](Self self) { return ToString(self.dtype()); })
      .def_prop_ro("place",
                   [](Self self) {
                     const Place place = self.place();
                     return ToString(place.is_host() ? Place::Cpu() : place);
                   })
      .def_prop_ro("is_borrowed", [](Self self) { return self.buffer().is_external(); })
      .def_prop_ro("lod", [](Self self) { return ToLists(self.lod()); })
      .def_prop_ro("num_levels", &LoDTensor::NumLevels)
      .def("num_elements", &LoDTensor::NumElements)
      .def("with_lod", WithLoD,
           nb::sig("def with_lod(self, levels: collections.abc.Sequence[object], lengths: bool, /)"
                   " -> Tensor"))
      .def("with_rows", [](Self self, Self rows) { return LoDTensor(self.lod(), rows); })
      .def("reshape",
           [](Self self, const Sizes& shape) {
             return LoDTensor(self.lod(), self.Reshape(Dims(shape)));
           })
      .def("slice_rows",
           [](Self self, int64_t begin, int64_t end) { return LoDTensor(self.Slice(begin, end)); })
      .def("slice_levels", &LoDTensor::SliceLevels)
      .def("slice_in_level", &LoDTensor::SliceInLevel)
      .def("suits", Suits)
      .def("copy", Copy, WithoutGil())
      .def("bfloat16_to_float32", BFloat16ToFloat32)
      .def("numpy", AsNumpy, nb::sig("def numpy(self) -> numpy.typing.NDArray[typing.Any]"))
      .def("dlpack", ToDlpack, nb::arg("stream").none(), nb::arg("max_version").none(),
           nb::arg("is_copy"))
      .def("to_bytes", ToBytes);
  m.def("check_lod_level", [](int levels) { LoD::Empty(levels); });
}

}  // namespace lodflow::python
