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
  const OnOpenMpThreads threads;
  Interruptibly(run);
}

class TorchFunction {
 public:
  TorchFunction(Function function, Names inputs, std::string_view place)
      : function_(std::move(function)),
        inputs_(std::move(inputs)),
        place_(Place::Parse(place)),
        torch_(nb::module_::import_("torch")),
        floats_(torch_.empty(0, nb::arg("dtype") = TypeOf(DataType::kFloat32),
                             nb::arg("device") = place)),
        device_(floats_.attr(torch_.device)) {}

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

  // Unless the graph is `retained`, the run may overwrite what was saved, but for the inputs.
  nb::tuple Backward(const Saved& saved, const nb::tuple& kept, const nb::tuple& given,
                     Stream stream, bool retained) const {
    Owners owners;
    std::vector<Tensor> tensors;
    std::vector<Buffer> untouched;
    for (const auto& [shape, owner, offset] : saved.tensors) {
      const Tensor whole = Import(kept[owner], owners);
      LODFLOW_CHECK(offset + shape.bytes() <= whole.bytes(), "a saved tensor has become smaller");
      const Buffer part =
          Buffer::External(whole.raw_data() + offset, shape.bytes(), place_, [whole] {});
      tensors.emplace_back(shape.dtype(), shape.dims(), part);
      const bool shared = std::ranges::count(saved.tensors, owner, &SavedTensor::owner) > 1;
      if (retained || shared || owner < inputs_.size()) untouched.push_back(part);
    }
    std::vector<LoDTensor> cotangents;
    for (const nb::handle cotangent : given)
      cotangents.emplace_back(cotangent.is_none() ? Tensor() : Import(cotangent, owners));
    const RunOptions options = OptionsFor(stream, owners);
    std::vector<LoDTensor> gradients;
    RunInTorch([&] {
      saved.pullback.WithTensors(std::move(tensors)).Run(cotangents, gradients, options);
    });
    return Export(gradients, owners);
  }

 private:
  // The tensor behind each Buffer of a call. An entry is valid while its Buffer lives, and a later
  // one may have the same address.
  struct Owner {
    const std::byte* data;
    int64_t bytes;
    DataType type;
    nb::handle tensor;
  };
  using Owners = std::vector<Owner>;

  // PyTorch's tensor of all the memory that `tensor` lies in, with its type; or nothing.
  nb::object OwnerOf(const Tensor& tensor, const Owners& owners) const {
    const Buffer& buffer = tensor.buffer();
    const auto found = std::find_if(owners.rbegin(), owners.rend(), [&](const Owner& owner) {
      return owner.data == buffer.data() && owner.bytes == buffer.size();
    });
    if (!buffer.is_external() || found == owners.rend()) return {};
    if (found->type == tensor.dtype()) return nb::borrow(found->tensor);
    return found->tensor.attr(torch_.view)(TypeOf(tensor.dtype()));
  }

  nb::handle TypeOf(DataType type) const { return torch_.types[static_cast<int>(type)]; }

  Buffer Borrow(const nb::object& tensor, DataType type, int64_t bytes, Owners& owners) const {
    const auto* data =
        std::bit_cast<std::byte*>(nb::cast<uintptr_t>(tensor.attr(torch_.data_ptr)()));
    const nb::handle owner = tensor;
    Buffer buffer = Buffer::External(data, bytes, place_, [owner] {
      if (!nb::is_alive()) return;
      const nb::gil_scoped_acquire acquired;
      owner.dec_ref();
    });
    owners.push_back({buffer.data(), bytes, type, owner.inc_ref()});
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
    return {shape.dtype(), shape.dims(), Borrow(tensor, shape.dtype(), shape.bytes(), owners)};
  }

  RunOptions OptionsFor(Stream stream, Owners& owners) const {
    if (!stream) return {};
    const auto allocate = [this, &owners](int64_t bytes) {
      const nb::gil_scoped_acquire acquired;
      const int64_t count = (bytes + 7) / 8 * 2;  // So that it can be viewed as any type.
      const nb::object tensor = floats_.attr(torch_.new_empty)(count);
      return Borrow(tensor, DataType::kFloat32, 4 * count, owners);
    };
    return {.stream = std::bit_cast<void*>(*stream), .wait = false, .allocate = allocate};
  }

  nb::object ByDlpack(const Tensor& tensor) const {
    return torch_.from_dlpack(ToDlpack(LoDTensor(tensor), {}, {}, false));
  }

  // No result may be a view in autograd's eyes, or it could not be changed in place.
  nb::object Export(const Tensor& result, const Owners& owners) const {
    nb::object owner = OwnerOf(result, owners);
    if (!owner.is_valid()) return ByDlpack(result);
    const Dims& dims = result.dims();
    if (dims.rank() == 1 && result.bytes() == result.buffer().size()) return owner;
    Sizes strides(dims.rank(), 1);
    for (int axis = dims.rank() - 1; axis > 0; --axis)
      strides[axis - 1] = strides[axis] * std::max<int64_t>(dims[axis], 1);
    const int64_t offset = (result.raw_data() - result.buffer().data()) / SizeOf(result.dtype());
    return owner.attr(torch_.as_strided)(ToSizes(dims), strides, offset);
  }

  nb::tuple Export(std::span<const LoDTensor> results, const Owners& owners) const {
    nb::list tensors;
    for (const Tensor& result : results) tensors.append(Export(result, owners));
    return nb::tuple(tensors);
  }

  SavedTensor Keep(const Tensor& tensor, const Owners& owners, nb::list& kept) const {
    SavedTensor saved = {Tensor(tensor.dtype(), tensor.dims()), 0, 0};
    nb::object owner = OwnerOf(tensor, owners);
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
  nb::object floats_;  // An empty float32 tensor on the device.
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
    std::ranges::transform(saved.result_lods, std::back_inserter(lods), ToLists);
    return lods;
  });
  nb::class_<TorchFunction>(m, "TorchFunction")
      .def(nb::init<Function, Names, std::string_view>())
      .def("forward", &TorchFunction::Forward, nb::arg("tensors"), nb::arg("others"),
           nb::arg("stream").none(), nb::arg("seed"))
      .def("backward", &TorchFunction::Backward, nb::arg("saved"), nb::arg("kept"),
           nb::arg("cotangents"), nb::arg("stream").none(), nb::arg("retained"));
  m.def("outline", Outline, nb::arg("shape"), nb::arg("lengths").none(), nb::arg("place"),
        nb::sig("def outline(shape: collections.abc.Sequence[int], lengths: object, place: str)"
                " -> Tensor"));
}

}  // namespace lodflow::python
