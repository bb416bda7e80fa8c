// Runs a split function on PyTorch's tensors. It reaches them through their Python methods, so it
// works with any build of PyTorch, and links to none.
//
// On a GPU, all memory comes from PyTorch's allocator, and a result is the very tensor that was
// allocated for it. PyTorch therefore counts and reuses that memory, and tracks it across streams,
// which it does not for memory that comes by DLPack. On the CPU, lodflow's own allocator is faster,
// since it keeps its pages.
#include <algorithm>
#include <bit>

#include "api/function.h"
#include "platform/cpu/openmp.h"
#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

using Stream = std::optional<uintptr_t>;

// The Python objects that every call needs. The names are interned, as look-ups are many.
struct Torch {
  explicit Torch(const nb::module_& torch)
      : from_dlpack(torch.attr("from_dlpack")), empty(torch.attr("empty")) {
    for (int i = 0; i < kNumDataTypes; ++i)
      types[i] = torch.attr(std::string(ToString(static_cast<DataType>(i))).c_str());
  }
  static nb::object Name(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  nb::object from_dlpack, empty;
  std::array<nb::object, kNumDataTypes> types;
  nb::object as_strided = Name("as_strided_"), contiguous = Name("contiguous"),
             data_ptr = Name("data_ptr"), device = Name("device"), dtype = Name("dtype"),
             is_neg = Name("is_neg"), new_empty = Name("new_empty"), shape = Name("shape"),
             view = Name("view");
};

// Where one of a Pullback's tensors lies, among those that PyTorch saves.
struct SavedTensor {
  Tensor shape;
  size_t owner;
  int64_t offset;
};

struct Saved {
  Pullback pullback;
  std::vector<SavedTensor> tensors;
  std::vector<LoD> result_lods;
};

void RunInTorch(const std::function<void()>& run) {
  std::optional<OnOpenMpThreads> threads;
  if (!getenv("XX_OWN")) threads.emplace();
  Interruptibly(run);
}

class TorchFunction {
 public:
  TorchFunction(Function function, Names inputs, std::string_view place)
      : function_(std::move(function)),
        inputs_(std::move(inputs)),
        place_(Place::Parse(place)),
        torch_(nb::module_::import_("torch")),
        bytes_(torch_.empty(0, nb::arg("dtype") = TypeOf(DataType::kUInt8),
                            nb::arg("device") = place)),
        device_(bytes_.attr(torch_.device)) {}

  // `others` has the feeds that are not PyTorch's, and under an input's name, its LoD. Returns the
  // results, the tensors to save, which begin with the inputs, and what else Backward needs.
  nb::tuple Forward(const nb::tuple& tensors, Batch others, Stream stream, uint64_t seed) const {
    LODFLOW_CHECK(tensors.size() == inputs_.size(), "the program takes {} tensors, not {}",
                  inputs_.size(), tensors.size());
    Owners owners;
    Batch& feeds = others;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      LoDTensor& feed = feeds[inputs_[i]];
      feed = Within(inputs_[i], [&] { return LoDTensor(feed.lod(), Import(tensors[i], owners)); });
    }
    RunOptions options = OptionsFor(stream, owners);
    options.seed = seed;
    std::vector<LoDTensor> results;
    Saved saved;
    RunInTorch([&] { saved.pullback = function_.Forward(feeds, results, options); });

    nb::list kept(tensors);
    for (Tensor& tensor : saved.pullback.TakeTensors())
      saved.tensors.push_back(Keep(tensor, owners, kept));
    for (const LoDTensor& result : results) saved.result_lods.push_back(result.lod());
    return nb::make_tuple(Export(results, owners), kept, std::move(saved));
  }

  nb::tuple Backward(const Saved& saved, const nb::tuple& kept, const nb::tuple& given,
                     Stream stream) const {
    Owners owners;
    std::vector<Tensor> tensors;
    for (const auto& [shape, owner, offset] : saved.tensors) {
      const Tensor whole = Import(kept[owner], owners);
      LODFLOW_CHECK(offset + shape.bytes() <= whole.bytes(), "a saved tensor has become smaller");
      const Buffer part =
          Buffer::External(whole.raw_data() + offset, shape.bytes(), place_, [whole] {});
      tensors.emplace_back(shape.dtype(), shape.dims(), part);
    }
    std::vector<LoDTensor> cotangents;
    for (const nb::handle cotangent : given)
      cotangents.emplace_back(cotangent.is_none() ? Tensor() : Import(cotangent, owners));
    const RunOptions options = OptionsFor(stream, owners);
    std::vector<LoDTensor> gradients;
    RunInTorch([&] { saved.pullback.WithTensors(tensors).Run(cotangents, gradients, options); });
    return Export(gradients, owners);
  }

 private:
  // The tensor behind each Buffer of a call. An entry is valid while its Buffer lives, and a later
  // one may have the same address.
  struct Owner {
    const std::byte* data;
    int64_t bytes;
    nb::handle tensor;
  };
  using Owners = std::vector<Owner>;

  static nb::handle OwnerOf(const Buffer& buffer, const Owners& owners) {
    const auto found = std::find_if(owners.rbegin(), owners.rend(), [&](const Owner& owner) {
      return owner.data == buffer.data() && owner.bytes == buffer.size();
    });
    return buffer.is_external() && found != owners.rend() ? found->tensor : nb::handle();
  }

  nb::handle TypeOf(DataType type) const { return torch_.types[static_cast<int>(type)]; }

  Buffer Borrow(const nb::object& tensor, int64_t bytes, Owners& owners) const {
    const auto* data =
        std::bit_cast<std::byte*>(nb::cast<uintptr_t>(tensor.attr(torch_.data_ptr)()));
    const nb::handle owner = tensor;
    Buffer buffer = Buffer::External(data, bytes, place_, [owner] {
      if (!nb::is_alive()) return;
      const nb::gil_scoped_acquire acquired;
      owner.dec_ref();
    });
    owners.push_back({buffer.data(), bytes, owner.inc_ref()});
    return buffer;
  }

  Tensor Import(nb::handle given, Owners& owners) const {
    const nb::object device = given.attr(torch_.device);
    LODFLOW_CHECK(device.equal(device_), "a tensor is on {}, but others are on {}",
                  nb::str(device).c_str(), place_);
    const nb::object type = given.attr(torch_.dtype);
    const auto* known = std::ranges::find_if(torch_.types, [&](auto& t) { return t.is(type); });
    LODFLOW_CHECK(known != torch_.types.end(), "no tensor can hold {}", nb::str(type).c_str());
    nb::object tensor = given.attr(torch_.contiguous)();
    if (nb::cast<bool>(tensor.attr(torch_.is_neg)())) tensor = tensor.attr("resolve_neg")();

    Dims dims;
    for (const nb::handle size : nb::borrow<nb::tuple>(tensor.attr(torch_.shape)))
      dims.push_back(nb::cast<int64_t>(size));
    const Tensor shape(static_cast<DataType>(known - torch_.types.begin()), dims.AtLeast1D());
    return {shape.dtype(), shape.dims(), Borrow(tensor, shape.bytes(), owners)};
  }

  RunOptions OptionsFor(Stream stream, Owners& owners) const {
    if (!stream) return {};
    const auto allocate = [this, &owners](int64_t bytes) {
      const nb::gil_scoped_acquire acquired;
      const int64_t whole = (bytes + 7) / 8 * 8;  // So that it can be viewed as any type.
      return Borrow(bytes_.attr(torch_.new_empty)(whole), whole, owners);
    };
    return {.stream = std::bit_cast<void*>(*stream), .wait = false, .allocate = allocate};
  }

  nb::object ByDlpack(const Tensor& tensor) const {
    return torch_.from_dlpack(ToDlpack(LoDTensor(tensor), {}, {}, false));
  }

  // No result may be a view in autograd's eyes, or it could not be changed in place.
  nb::object Export(const Tensor& result, const Owners& owners) const {
    const nb::handle owner = OwnerOf(result.buffer(), owners);
    if (!owner) return ByDlpack(result);
    const Dims& dims = result.dims();
    Sizes strides(dims.rank(), 1);
    for (int axis = dims.rank() - 1; axis > 0; --axis)
      strides[axis - 1] = strides[axis] * std::max<int64_t>(dims[axis], 1);
    const int64_t offset = (result.raw_data() - result.buffer().data()) / SizeOf(result.dtype());
    const nb::object typed = owner.attr(torch_.view)(TypeOf(result.dtype()));
    return typed.attr(torch_.as_strided)(ToSizes(dims), strides, offset);
  }

  nb::tuple Export(std::span<const LoDTensor> results, const Owners& owners) const {
    nb::list tensors;
    for (const Tensor& result : results) tensors.append(Export(result, owners));
    return nb::tuple(tensors);
  }

  SavedTensor Keep(const Tensor& tensor, const Owners& owners, nb::list& kept) const {
    SavedTensor saved = {Tensor(tensor.dtype(), tensor.dims()), 0, 0};
    nb::object owner = nb::borrow(OwnerOf(tensor.buffer(), owners));
    if (owner.is_valid()) {
      saved.offset = tensor.raw_data() - tensor.buffer().data();
    } else {
      owner = ByDlpack(tensor);
    }
    while (saved.owner < kept.size() && !owner.is(kept[saved.owner])) ++saved.owner;
    if (saved.owner == kept.size()) kept.append(owner);
    return saved;
  }

  Function function_;
  Names inputs_;
  Place place_;
  Torch torch_;
  nb::object bytes_;  // An empty uint8 tensor on the device.
  nb::object device_;
};

// A tensor with no elements, which only tells a program the shape and the lengths of a batch.
LoDTensor Outline(const Sizes& shape, const std::optional<Level>& lengths, std::string_view place) {
  const Tensor empty(DataType::kBool, Dims(shape),
                     Buffer::External(nullptr, 0, Place::Parse(place)));
  if (!lengths) return LoDTensor(empty);
  return {LoD::FromLengths({{lengths->data(), lengths->data() + lengths->size()}}), empty};
}

}  // namespace

void BindTorch(nb::module_& m) {
  nb::class_<Saved>(m, "Saved").def_prop_ro("result_lods", [](const Saved& saved) {
    std::vector<LoD::Lists> lods;
    for (const LoD& lod : saved.result_lods) lods.push_back(ToLists(lod));
    return lods;
  });
  nb::class_<TorchFunction>(m, "TorchFunction")
      .def(nb::init<Function, Names, std::string_view>())
      .def("forward", &TorchFunction::Forward, nb::arg("tensors"), nb::arg("others"),
           nb::arg("stream").none(), nb::arg("seed"))
      .def("backward", &TorchFunction::Backward, nb::arg("saved"), nb::arg("kept"),
           nb::arg("cotangents"), nb::arg("stream").none());
  m.def("outline", Outline, nb::arg("shape"), nb::arg("lengths").none(), nb::arg("place"),
        nb::sig("def outline(shape: collections.abc.Sequence[int], lengths: object, place: str)"
                " -> Tensor"));
}

}  // namespace lodflow::python
