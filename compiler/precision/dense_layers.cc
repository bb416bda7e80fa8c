#include "compiler/precision/dense_layers.h"

#include <algorithm>
#include <map>

#include "compiler/analysis/properties.h"

namespace lodflow {

const LoDTensor* Values::Floats(int block, const std::string& name) const {
  const Variable& value = use_def.ValueOf(block, name);
  if (!value.Holds<LoDTensor>() || use_def.IsMixed(block, name)) return nullptr;
  const auto& tensor = value.Get<LoDTensor>();
  return tensor.dtype() == DataType::kFloat32 ? &tensor : nullptr;
}

bool Values::IsStable(const std::string& name) const {
  const std::vector<OpPosition>& writers = use_def.Writers(name);
  if (writers.empty()) return true;
  const auto is_later = [&](OpPosition at) { return at > writers[0]; };
  return writers.size() == 1 && std::ranges::all_of(use_def.Readers(name), is_later);
}

bool Values::IsConstantParameter(int block, const std::string& name) const {
  const LoDTensor* value = Floats(block, name);
  return value != nullptr && value->dims().Product() != kUnknown && use_def.Writers(name).empty() &&
         FindVar(use_def.program(), block, name)->persistable;
}

bool Values::IsTemporary(const std::string& name) const {
  const VarDesc& var = *use_def.program().FindVar(name);
  return IsStable(name) && !kept_.contains(name) && !var.persistable && !var.stop_gradient;
}

std::optional<size_t> Values::OnlyReader(int block, const std::string& name) const {
  const std::vector<OpPosition>& readers = use_def.Readers(name);
  if (!IsTemporary(name) || readers.size() != 1 || readers[0].block != block) return std::nullopt;
  return readers[0].index;
}

std::optional<DenseLayer> Values::DenseLayerAt(OpPosition at) const {
  const OpDesc& op = use_def.OpAt(at);
  const bool is_fc = op.type == BuiltInType("fc");
  if (!is_fc && op.type != "mul" && op.type != "matmul_v2") return std::nullopt;
  DenseLayer layer = {op.Input(is_fc ? "Input" : "X")[0], op.Input(is_fc ? "W" : "Y")[0],
                      op.Input("Bias"), op.Output("Out")[0]};
  const LoDTensor* input = Floats(at.block, layer.input);
  const auto is_constant = [&](const auto& name) { return IsConstantParameter(at.block, name); };
  if (input == nullptr || input->dims().rank() < 2 || !is_constant(layer.weight) ||
      !std::ranges::all_of(layer.bias, is_constant) || layer.output == kEmptyName) {
    return std::nullopt;
  }
  const Dims& weight = Floats(at.block, layer.weight)->dims();
  const bool along_last_axis =
      op.type == "matmul_v2" ? !AttrOf<bool>(op, "trans_x")
                             : AttrOf<int>(op, is_fc ? "in_num_col_dims" : "x_num_col_dims") ==
                                   input->dims().rank() - 1;
  if (!along_last_axis || weight.rank() != 2) return std::nullopt;
  layer.transposed = op.type == "matmul_v2" && AttrOf<bool>(op, "trans_y");
  layer.depth = weight[layer.transposed ? 1 : 0];
  layer.width = weight[layer.transposed ? 0 : 1];
  if (is_fc) layer.activation = AttrOf<std::string>(op, "activation_type");

  const std::optional<size_t> reader = OnlyReader(at.block, layer.output);
  if (!reader || !layer.activation.empty()) return layer;
  const OpDesc& next = use_def.OpAt({at.block, *reader});
  if (next.type == "gelu" && !AttrOf<bool>(next, "approximate") &&
      IsStable(next.Output("Out")[0])) {
    layer.activation = "gelu";
    layer.output = next.Output("Out")[0];
    layer.gelu = reader;
  }
  return layer;
}

void RemoveInactiveDropout(ProgramDesc& program, const NameSet& kept) {
  const ProgramDesc before = program;
  const Values values(before, kept);
  const auto is_unread = [&](const auto& name) { return values.use_def.Readers(name).empty(); };
  const auto in_first_block = [](OpPosition at) { return at.block == 0; };
  std::map<std::string, std::string> aliases;
  for (OpDesc& op : std::exchange(program.blocks[0].ops, {})) {
    for (const std::string& name : op.Reads()) {
      if (const auto found = aliases.find(name); found != aliases.end())
        op.RenameInputs(name, found->second);
    }
    if (op.type == "dropout" && AttrOf<bool>(op, "is_test") &&
        AttrOf<std::string>(op, "dropout_implementation") == "upscale_in_train" &&
        std::ranges::all_of(op.Output("Mask"), is_unread) && values.IsStable(op.Input("X")[0]) &&
        values.IsTemporary(op.Output("Out")[0]) &&
        std::ranges::all_of(values.use_def.Readers(op.Output("Out")[0]), in_first_block)) {
      aliases[op.Output("Out")[0]] = op.Input("X")[0];
    } else {
      program.blocks[0].ops.push_back(std::move(op));
    }
  }
}

}  // namespace lodflow
