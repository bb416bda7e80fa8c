#include "api/streams.h"

#include <cstring>

#include "python/binding/binding.h"

namespace lodflow::python {
namespace {

using Keys = std::vector<std::string_view>;

// The usual forms of an input, in one step, since a frame takes only tens of microseconds: a list
// of arrays of the right type and of one shape of rows, or an integer. Nothing for any other.
std::optional<LoDTensor> QuickInput(nb::handle value, const VarDesc& var) {
  if (int64_t number = 0; PyLong_CheckExact(value.ptr()) && var.dtype == DataType::kInt64 &&
                          nb::try_cast(value, number)) {
    return LoDTensor::FromValues(std::vector{number}, {1});
  }
  if (!PyList_CheckExact(value.ptr()) || nb::len(value) == 0) return std::nullopt;
  static const nb::handle numpy_array =
      nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  std::vector<ReadOnlyArray> chunks;
  chunks.reserve(nb::len(value));
  LoDBuilder lengths(1);
  for (const nb::handle item : nb::borrow<nb::list>(value)) {
    ReadOnlyArray& chunk = chunks.emplace_back();
    if (!item.type().is(numpy_array) || !nb::try_cast(item, chunk, /*convert=*/false) ||
        TypeOf(chunk.dtype()) != var.dtype || chunk.ndim() == 0 ||
        chunk.ndim() != chunks[0].ndim() ||
        (var.lod_level > 0 && chunk.ndim() != static_cast<size_t>(var.dims.rank())) ||
        !std::equal(chunk.shape_ptr() + 1, chunk.shape_ptr() + chunk.ndim(),
                    chunks[0].shape_ptr() + 1)) {
      return std::nullopt;
    }
    lengths.AddLength(0, chunk.shape_ptr()[0]);
  }
  const LoD lod = lengths.Build();
  const Dims dims(std::span(chunks[0].shape_ptr(), chunks[0].ndim()));
  LoDTensor all(lod, Tensor(var.dtype, dims.With(0, lod.NumRows())));
  std::byte* to = all.Allocate(HostAllocator());
  for (const ReadOnlyArray& chunk : chunks)
    to = std::copy_n(static_cast<const std::byte*>(chunk.data()), chunk.nbytes(), to);
  return all;
}

// `owner` is the package's Streams, which converts keys and inputs of any other form.
std::vector<LoDTensor> Call(const Streams& streams, nb::handle owner, nb::handle given_keys,
                            const nb::dict& feeds, bool closing) {
  // Another thread may change a list while the views of its strings are in use.
  nb::tuple texts = PyList_CheckExact(given_keys.ptr()) ? nb::tuple(given_keys) : nb::tuple();
  Keys keys;
  if (texts.empty() || !nb::try_cast(texts, keys)) {
    texts = nb::tuple(owner.attr("_texts")(given_keys));
    keys = nb::cast<Keys>(texts);
  }
  std::vector<LoDTensor> inputs(streams.inputs().size()), results;
  for (const auto [name, value] : feeds) {
    const int k = streams.FindInput(nb::cast<std::string_view>(name));
    if (k < 0) continue;
    std::optional<LoDTensor> quick = QuickInput(value, streams.inputs()[k]);
    inputs[k] = quick ? std::move(*quick) : nb::cast<LoDTensor>(owner.attr("_conform")(value, k));
  }
  Interruptibly(
      [&] { closing ? streams.Close(keys, inputs, results) : streams.Run(keys, inputs, results); });
  return results;
}

}  // namespace

void BindStreams(nb::module_& m) {
  nb::class_<Streams>(m, "Streams")
      .def(
          "__init__",
          [](Streams* self, const Model& model, const Names& fetches,
             const std::map<std::string, std::string>& state, const Batch& initial, int window,
             int64_t max_streams) {
            new (self) Streams(model, {fetches, state, initial, window, max_streams});
          },
          WithoutGil())
      .def_prop_ro("inputs", &Streams::inputs, nb::rv_policy::copy)
      .def_prop_ro("fetches", &Streams::fetches)
      .def("call", Call, nb::arg("owner"), nb::arg("keys").none(), nb::arg("feeds"),
           nb::arg("closing"))
      .def(
          "reset", [](const Streams& self, const Keys& keys) { self.Reset(keys); }, WithoutGil())
      .def("save",
           [](const Streams& self, std::string_view key) {
             const std::string saved = (GilRelease(), self.Save(key));
             return nb::bytes(saved.data(), saved.size());
           })
      .def("restore",
           [](const Streams& self, std::string_view key, const nb::bytes& saved) {
             const std::string_view bytes(saved.c_str(), saved.size());
             const GilRelease released;
             self.Restore(key, bytes);
           })
      .def("keys", &Streams::keys, WithoutGil())
      .def("size", &Streams::size, WithoutGil())
      .def("contains", &Streams::contains, WithoutGil())
      .def("explain", &Streams::Explain, WithoutGil());
}

}  // namespace lodflow::python
