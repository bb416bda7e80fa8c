#include <cstring>
#include <map>

#include "tests/fuzz/edits.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using Sizes = std::map<int64_t, int64_t>;

// Around the widths of vectors and tiles.
int64_t AnySize(Dice& dice) {
  return dice.OneIn(4) ? dice.Among({7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 130, 257})
                       : dice.Between(0, 5);
}

LoD AnyLoD(int levels, int64_t rows, Dice& dice) {
  LoD::Lists offsets(levels);
  for (int level = levels - 1; level >= 0; --level) {
    offsets[level] = AnyOffsets(rows, dice);
    rows = std::ssize(offsets[level]) - 1;
  }
  return LoD::FromOffsets(offsets);
}

void EditAttributes(Trial& trial, const std::function<void(const std::string&, Attribute&)>& edit) {
  for (BlockDesc& block : trial.program.blocks) {
    for (OpDesc& op : block.ops) {
      for (auto& [name, value] : op.attrs) edit(name, value);
    }
  }
}

// A recurrent layer has sizes that are multiples of its width.
void ReplaceSizes(Trial& trial, const Sizes& sizes, Dice& dice) {
  const bool multiples = dice.OneIn(2);
  const auto replaced = [&](int64_t size) {
    if (sizes.contains(size)) return sizes.at(size);
    for (const auto& [old, now] : sizes) {
      if (multiples && old > 1 && size % old == 0 && size < 1000) return size / old * now;
    }
    return size;
  };
  for (const auto& [name, tensor] : Batch(trial.feeds)) {
    Dims dims = tensor.dims();
    for (int axis = tensor.lod().empty() ? 0 : 1; axis < dims.rank(); ++axis)
      dims[axis] = replaced(dims[axis]);
    if (dims != tensor.dims()) trial.Feed(name, Reshaped(tensor, dims, tensor.lod(), dice));
  }
  EditAttributes(trial, [&](const std::string& name, Attribute& value) {
    if (name != "shape" && name != "sections" && name != "depth" && name != "new_dim") return;
    std::ranges::transform(value.integers, value.integers.begin(), replaced);
  });
}

// A feed with a row for each row or sequence of the old LoD gets one for each of the new.
void ReplaceLoD(Trial& trial, const LoD& old, const LoD& now, Dice& dice) {
  Sizes rows = {{old.NumElements(), now.NumElements()}, {old.NumRows(), now.NumRows()}};
  for (const auto& [name, tensor] : Batch(trial.feeds)) {
    const Dims& dims = tensor.dims();
    const VarDesc* var = trial.program.blocks[0].FindVar(name);
    if (tensor.lod() == old) {
      trial.Feed(name, Reshaped(tensor, dims.With(0, now.NumRows()), now, dice));
    } else if (tensor.NumLevels() == 1 && tensor.NumElements() == old.NumElements()) {
      LoDBuilder builder(1);
      for (int64_t i = 0; i < now.NumElements(); ++i) builder.AddLength(0, dice.Between(0, 3));
      const LoD lod = builder.Build();
      trial.Feed(name, Reshaped(tensor, dims.With(0, lod.NumRows()), lod, dice));
    } else if (tensor.lod().empty() && rows.contains(dims[0]) && var && var->dims[0] == kUnknown) {
      trial.Feed(name, Reshaped(tensor, dims.With(0, rows[dims[0]]), {}, dice));
    }
  }
}

// Values that the new type cannot hold become 1.
LoDTensor Converted(const LoDTensor& tensor, DataType dtype) {
  std::vector<double> values = ToDoubles(tensor);
  const double least = dtype == DataType::kUInt8 ? 0 : -128;
  for (double& value : values) {
    if (!IsFloat(dtype) && !(value >= least && value < 128)) value = 1;
  }
  return FromDoubles(values, dtype, tensor.dims(), tensor.lod());
}

void ReplaceType(Trial& trial, DataType old, DataType now) {
  for (const auto& [name, tensor] : Batch(trial.feeds)) {
    if (tensor.dtype() == old) trial.Feed(name, Converted(tensor, now));
  }
  EditAttributes(trial, [&](const std::string& name, Attribute& value) {
    if (name.ends_with("dtype") && value == Attribute(old)) value = now;
  });
}

DataType AnyType(Dice& dice) { return static_cast<DataType>(dice.Between(0, kNumDataTypes - 1)); }

}  // namespace

std::vector<int64_t> AnyOffsets(int64_t count, Dice& dice) {
  if (count == 0 && dice.OneIn(2)) return {0};
  std::vector<int64_t> offsets = {0, count};
  for (int cuts = dice.Among({0, 1, 1, 2, 2, 3, 5, 18}); cuts > 0; --cuts)
    offsets.push_back(dice.Between(0, count));
  std::ranges::sort(offsets);
  return offsets;
}

LoD::Lists OffsetsOf(const LoD& lod) {
  LoD::Lists offsets;
  for (int level = 0; level < lod.NumLevels(); ++level)
    offsets.emplace_back(lod[level].begin(), lod[level].end());
  return offsets;
}

LoDTensor Reshaped(const LoDTensor& tensor, const Dims& dims, const LoD& lod, Dice& dice) {
  LoDTensor result(lod, Tensor(tensor.dtype(), dims));
  LODFLOW_CHECK(result.numel() <= 5000, "that would be slow");
  VisitType(tensor.dtype(), [&]<class T>(T) {
    T* to = result.mutable_data<T>(Place::Cpu());
    for (int64_t i = 0; i < result.numel(); ++i) {
      to[i] = tensor.numel() > 0 ? tensor.data<T>()[i % tensor.numel()] : Convert<T>(1);
      // Equal rows would hide a mix-up.
      if constexpr (std::is_floating_point_v<T>) {
        if (i >= tensor.numel()) to[i] *= static_cast<T>(dice.Between(500, 999)) / 1000;
      }
    }
  });
  return result;
}

void Refit(Trial& trial, const std::string& name, const LoDTensor& like, Dice& dice) {
  const LoDTensor old = trial.feeds.at(name);
  if (old.dtype() != like.dtype()) ReplaceType(trial, old.dtype(), like.dtype());
  Sizes sizes;
  const int rank = std::min(old.dims().rank(), like.dims().rank());
  for (int axis = old.lod().empty() ? 0 : 1; axis < rank; ++axis) {
    if (old.dims()[axis] > 1) sizes.emplace(old.dims()[axis], like.dims()[axis]);
  }
  ReplaceSizes(trial, sizes, dice);
  if (!old.lod().empty() && !like.lod().empty()) ReplaceLoD(trial, old.lod(), like.lod(), dice);
  trial.Feed(name, like);
}

void ChangeASize(Trial& trial, Dice& dice) {
  const LoDTensor tensor = Pick(trial.feeds, dice).second;
  const int axis = static_cast<int>(dice.Between(0, tensor.dims().rank() - 1));
  if (axis == 0 && !tensor.lod().empty()) return ChangeALoD(trial, dice);
  Sizes sizes = {{tensor.dims()[axis], AnySize(dice)}};
  if (dice.OneIn(8)) {
    // Beside a zero, a size of any magnitude costs no memory.
    sizes.begin()->second = int64_t{1} << dice.Among({31, 40, 55});
    sizes[tensor.dims()[static_cast<int>(dice.Between(0, tensor.dims().rank() - 1))]] = 0;
  }
  ReplaceSizes(trial, sizes, dice);
}

void ChangeALoD(Trial& trial, Dice& dice) {
  const LoD old = Pick(trial.feeds, dice).second.lod();
  LODFLOW_CHECK(!old.empty(), "it has no LoD");
  const int levels = dice.OneIn(4) ? dice.Among({1, 2, 3}) : old.NumLevels();
  ReplaceLoD(trial, old, AnyLoD(levels, AnySize(dice), dice), dice);
}

void ChangeAType(Trial& trial, Dice& dice) {
  const DataType old = Pick(trial.feeds, dice).second.dtype();
  const DataType usual = IsFloat(old) ? kFloat32 : kInt32;
  ReplaceType(trial, old, old == usual || dice.OneIn(3) ? AnyType(dice) : usual);
}

void MisshapeAFeed(Trial& trial, Dice& dice) {
  const auto [name, tensor] = Pick(trial.feeds, dice);
  if (dice.OneIn(10)) return trial.Feed(name, Converted(tensor, AnyType(dice)));
  std::vector<int64_t> sizes(tensor.dims().begin(), tensor.dims().end());
  int levels = tensor.NumLevels();
  do {
    const auto axis = sizes.begin() + dice.Between(0, std::ssize(sizes) - 1);
    const int64_t kind = dice.Between(0, 5);
    if (kind <= 1) *axis = AnySize(dice);
    if (kind == 2) *axis = dice.Among<int64_t>({0, 1, *axis + 1, *axis * 2, *axis / 2});
    if (kind == 3) sizes.insert(axis + dice.Between(0, 1), dice.Among({1, 1, 2, 0}));
    if (kind == 4 && sizes.size() > 1) sizes.erase(axis);
    if (kind == 5) levels = dice.Among({0, 1, 1, 2, 3});
  } while (dice.OneIn(3));
  const bool same = sizes[0] == tensor.dims()[0] && levels == tensor.NumLevels();
  const LoD lod = same && !dice.OneIn(4) ? tensor.lod() : AnyLoD(levels, sizes[0], dice);
  trial.Feed(name, Reshaped(tensor, Dims(sizes), lod, dice));
}

void ChangeValues(Trial& trial, Dice& dice) {
  LoDTensor& tensor = Pick(trial.feeds, dice).second;
  LODFLOW_CHECK(tensor.numel() > 0, "it has no values");
  tensor = Reshaped(tensor, tensor.dims(), tensor.lod(), dice);  // The samples share theirs.
  VisitType(tensor.dtype(), [&]<class T>(T) {
    const std::span values(tensor.mutable_data<T>(Place::Cpu()), tensor.numel());
    do {
      const T value =
          IsFloat(kTypeOf<T>) ? Convert<T>(AnyReal(dice)) : Convert<T>(AnyInteger(dice));
      if (dice.OneIn(6)) std::ranges::fill(values, value);
      Pick(values, dice) = value;
    } while (dice.OneIn(2));
  });
}

}  // namespace lodflow::test
