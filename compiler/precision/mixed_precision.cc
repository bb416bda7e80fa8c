// A block of a transformer becomes seven launches:
//
//   q, k, v = fc(x), fc(x), fc(x)        qkv = @half_fc(x16)
//   a = attention(q, k, v)               a = @half_attention(qkv)
//   y = layer_norm(x + dropout(fc(a)))   y, y16 = @residual_norm(x, @half_fc(a))
//   h = gelu(fc(y))                      h = @half_fc(y16)
//   z = layer_norm(y + dropout(fc(h)))   z, z16 = @residual_norm(y, @half_fc(h))
//
// With a gradient, each 16-bit value has one reader, so that gradients are added up in float32.
#include <algorithm>
#include <cmath>

#include "compiler/analysis/properties.h"
#include "compiler/precision/passes.h"
#include "compiler/precision/transformer_patterns.h"
#include "framework/origin.h"

namespace lodflow {
namespace {

class MixedPrecision : TransformerPatterns {
 public:
  MixedPrecision(const Values& values, BlockDesc& block, DataType type, bool differentiated)
      : TransformerPatterns(FindTransformerPatterns(values, type, differentiated)),
        values_(values),
        block_(block),
        type_(type),
        differentiated_(differentiated) {}

  void Rewrite() {
    const Ops old_ops = std::exchange(block_.ops, {});
    for (size_t i = 0; i < old_ops.size(); ++i) {
      if (absorbed.contains(i)) continue;
      if (!replacements.contains(i)) {
        block_.ops.push_back(old_ops[i]);
        continue;
      }
      where_ = old_ops[i].Where();
      std::visit([&](const auto& pattern) { Replace(pattern); }, replacements.at(i));
    }
  }

 private:
  bool NeedsFloat32(const std::string& name) {
    const std::multiset<size_t>& half = half_readers[name];
    return !values_.IsTemporary(name) || (differentiated_ && half.size() > 1) ||
           std::ranges::any_of(values_.use_def.Readers(name), [&](OpPosition at) {
             return at.block > 0 || !(half.contains(at.index) || IsJoined(at.index));
           });
  }
  bool IsJoined(size_t i) const { return absorbed.contains(i) && replacements.contains(i); }

  void Emit(std::string_view type, std::vector<Slot> inputs, std::vector<Slot> outputs,
            OpDesc::Attributes attrs = {}) {
    attrs.emplace_back(kStandsFor, where_);
    block_.ops.push_back(
        {BuiltInType(type), std::move(inputs), std::move(outputs), std::move(attrs)});
  }

  Names NewHalf(const std::string& name) {
    return {block_.AddVar({Format("{}@{}@{}", name, type_, block_.ops.size())}).name};
  }

  // For one reader.
  Names Half(const std::string& name) {
    if (!halves_.contains(name))
      Emit("cast", {{"X", {name}}}, {{"Out", halves_[name] = NewHalf(name)}},
           {{"out_dtype", type_}});
    return differentiated_ ? halves_.extract(name).mapped() : halves_.at(name);
  }

  // Makes a 16-bit result that of the old operator.
  void Define(const std::string& name, const Names& half) {
    const bool widens = NeedsFloat32(name);
    if (widens) Emit("cast", {{"X", half}}, {{"Out", {name}}}, {{"out_dtype", DataType::kFloat32}});
    if (!widens || !differentiated_) halves_[name] = half;
  }

  Names EmitLayers(const std::vector<DenseLayer>& layers, bool widens) {
    const DenseLayer& first = layers[0];
    Names weights, biases;
    for (const DenseLayer& layer : layers) {
      weights.push_back(layer.weight);
      biases.insert(biases.end(), layer.bias.begin(), layer.bias.end());
    }
    const Names input = Half(first.input);
    Names out = widens ? Names{first.output} : NewHalf(first.output);
    Emit("@half_fc", {{"Input", input}, {"W", weights}, {"Bias", biases}}, {{"Out", out}},
         {{"transposed", first.transposed}, {"widens", widens}, {"activation", first.activation}});
    return out;
  }

  void Replace(const DenseLayer& layer) {
    const bool widens =
        NeedsFloat32(layer.output) && (!differentiated_ || layer.activation.empty());
    const Names out = EmitLayers({layer}, widens);
    if (!widens) Define(layer.output, out);
  }

  void Replace(const Gate& gate) {
    const Names input = Half(gate.input), out = NewHalf(gate.output);
    Emit("@half_gate", {{"X", input}}, {{"Out", out}});
    Define(gate.output, out);
  }

  void Replace(const Attention& attention) {
    const OpDesc& op = *attention.op;
    Names qkv;
    if (attention.projections.empty()) {
      for (const char* slot : {"Q", "K", "V"}) qkv.push_back(Half(op.Input(slot)[0])[0]);
    } else {
      qkv = EmitLayers(attention.projections, false);
    }
    if (const OpDesc* rotation = attention.rotation) {
      const Names unturned = std::exchange(qkv, NewHalf(op.Input("Q")[0]));
      Emit("@half_rotation",
           {{"X", unturned}, {"Cos", rotation->Input("Cos")}, {"Sin", rotation->Input("Sin")}},
           {{"Out", qkv}});
    }
    const int heads = AttrOf<int>(op, "num_heads");
    const int64_t head_width = values_.Floats(0, op.Input("Q")[0])->dims()[1] / heads;
    const auto scale = AttrOf<double>(op, "scale");
    const Names out = NewHalf(op.Output("Out")[0]);
    Emit("@half_attention", {{"QKV", qkv}, {"PositionBias", op.Input("PositionBias")}},
         {{"Out", out}},
         {{"num_heads", heads},
          {"window", AttrOf<int>(op, "window")},
          {"scale", scale != 0 ? scale : 1 / std::sqrt(head_width)},
          {"dropout_prob", AttrOf<bool>(op, "is_test") ? 0 : AttrOf<double>(op, "dropout_prob")}});
    Define(op.Output("Out")[0], out);
  }

  void Replace(const Norm& norm) {
    const OpDesc& op = *norm.op;
    const std::string& y = op.Output("Y")[0];
    const Names branch = norm.branch.empty() ? Names() : Half(norm.branch[0]);
    Emit("@residual_norm",
         {{"X", {norm.x}},
          {"Branch", branch},
          {"Scale", op.Input("Scale")},
          {"Bias", op.Input("Bias")}},
         {{"Sum", norm.sum},
          {"Y", NeedsFloat32(y) ? Names{y} : Names()},
          {"HalfY", half_readers[y].empty() ? Names() : halves_[y] = NewHalf(y)}},
         {{"epsilon", AttrOf<double>(op, "epsilon")},
          {"dropout_prob", norm.dropout_prob},
          {"dtype", type_}});
  }

  const Values& values_;
  BlockDesc& block_;
  const DataType type_;
  const bool differentiated_;
  std::map<std::string, Names> halves_;
  std::string where_;
};

}  // namespace

void UseMixedPrecision(ProgramDesc& program, DataType type, const NameSet& kept,
                       bool differentiated) {
  RemoveInactiveDropout(program, kept);
  const ProgramDesc before = program;
  const Values values(before, kept);
  MixedPrecision(values, program.blocks[0], type, differentiated).Rewrite();
}

}  // namespace lodflow
