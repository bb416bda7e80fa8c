// lodflow._core: the C++ API as plain names, lists and tensors. The package makes it pleasant.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "framework/lod_tensor.h"
#include "python/binding/interrupts.h"

namespace lodflow::python {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<GilRelease>;
using Sizes = std::vector<int64_t>;
using ReadOnlyArray = nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>;
using Level = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline Sizes ToSizes(const Dims& dims) { return {dims.begin(), dims.end()}; }
/// What comes from a file need not be UTF-8.
inline nb::str ToText(std::string_view bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}
LoD::Lists ToLists(const LoD& lod);
/// Nothing if a tensor cannot hold such elements.
std::optional<DataType> TypeOf(nb::dlpack::dtype type);
/// The array must outlive the view. One that needs converting is a TypeError.
LoDTensor ViewOf(const ReadOnlyArray& array);
/// An array that owns the rows.
nb::object ToNumpy(LoDTensor rows);
/// A capsule of the rows, for a consumer that works on `stream`.
nb::object ToDlpack(const LoDTensor& self, std::optional<uintptr_t> stream,
                    std::optional<std::pair<int, int>> max_version, bool is_copy);

void BindTensor(nb::module_& m);
void BindProgram(nb::module_& m);
void BindModel(nb::module_& m);
void BindStreams(nb::module_& m);
void BindOnnx(nb::module_& m);
void BindTorch(nb::module_& m);

}  // namespace lodflow::python
