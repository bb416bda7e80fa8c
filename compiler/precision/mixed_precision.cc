// A block of a transformer becomes seven launches:
//
//   q, k, v = fc(x), fc(x), fc(x)      qkv = @half_fc(x16)
//   a = attention(q, k, v)             a = @half_attention(qkv)
//   y = layer_norm(x + fc(a))          y, y16 = @residual_norm(x, @half_fc(a))
//   h = gelu(fc(y))                    h = @half_fc(y16)
//   z = layer_norm(y + fc(h))          z, z16 = @residual_norm(y, @half_fc(h))
//
// The values have no scale. So float16, with its small range, is only for those that are at most
// two dense layers from a layer norm, which bounds them.
#include <algorithm>
#include <map>
#include <set>

#include "compiler/analysis/properties.h"
#include "compiler/precision/dense_layers.h"
#include "compiler/precision/passes.h"
#include "framework/origin.h"

namespace lodflow {
namespace {

class TransformerHalver {
 public:
  TransformerHalver(ProgramDesc& program, DataType type, const NameSet& kept)
      : before_(program),
        old_ops_(before_.blocks[0].ops),
        values_(before_, kept),
        block_(program.blocks[0]),
        type_(type) {}

  void Run() {
    for (size_t i = 0; i < old_ops_.size(); ++i) {
      ChooseLayer(i);
      ChooseAttention(i);
      if (old_ops_[i].type == "layer_norm") layers_since_norm_[old_ops_[i].Output("Y")[0]] = 0;
    }
    for (size_t i = 0; i < old_ops_.size(); ++i) ChooseNorm(i);
    block_.ops.clear();
    for (index_ = 0; index_ < old_ops_.size(); ++index_) {
      if (absorbed_.contains(index_)) continue;
      if (layers_.contains(index_)) {
        EmitLayers({layers_.at(index_)});
      } else if (attentions_.contains(index_)) {
        EmitAttention(old_ops_[index_], attentions_.at(index_));
      } else if (norms_.contains(index_)) {
        EmitNorm(norms_.at(index_));
      } else {
        block_.ops.push_back(old_ops_[index_]);
      }
    }
  }

 private:
  struct Norm {
    const OpDesc* op;
    std::string x;
    Names branch;
    Names sum;
  };

  // Which operators are replaced.

  std::optional<int> LayersSinceNorm(const std::string& name) const {
    const auto found = layers_since_norm_.find(name);
    return found != layers_since_norm_.end() ? std::optional(found->second) : std::nullopt;
  }

  bool IsReadBy(const std::string& name, std::string_view type) const {
    return std::ranges::any_of(values_.use_def.Readers(name), [&](OpPosition at) {
      return values_.use_def.OpAt(at).type == type;
    });
  }

  bool FeedsTransformer(const std::string& name) const {
    const std::optional<size_t> reader = values_.OnlyReader(0, name);
    return IsReadBy(name, "sequence_attention") ||
           (reader && old_ops_[*reader].type == "elementwise_add" &&
            IsReadBy(old_ops_[*reader].Output("Out")[0], "layer_norm"));
  }

  void ChooseLayer(size_t i) {
    const std::optional<DenseLayer> layer = values_.DenseLayerAt({0, i});
    if (!layer || !values_.IsStable(layer->input) || !values_.IsStable(layer->output)) return;
    const auto suits = [](int64_t size) { return size >= 64 && size % 8 == 0; };
    if (!suits(layer->depth) || !suits(layer->width)) return;
    if (layer->activation == "sigmoid" || layer->activation == "tanh") return;
    if (const int since = LayersSinceNorm(layer->input).value_or(2); since < 2) {
      layers_since_norm_[layer->output] = since + 1;
    } else if (type_ != DataType::kBFloat16 || !FeedsTransformer(layer->output)) {
      return;
    }
    layers_[i] = *layer;
    layer_of_[layer->output] = i;
    half_reads_.insert({layer->input, i});
    if (layer->gelu) absorbed_.insert(*layer->gelu);
  }

  void ChooseAttention(size_t i) {
    const OpDesc& op = old_ops_[i];
    if (op.type != "sequence_attention" || AttrOf<bool>(op, "causal")) return;
    if (!IsUnused(op.Output("LogSumExp")) || !values_.IsStable(op.Output("Out")[0])) return;
    const Names qkv = {op.Input("Q")[0], op.Input("K")[0], op.Input("V")[0]};
    const int64_t heads = AttrOf<int>(op, "num_heads");
    for (const std::string& name : qkv) {
      const LoDTensor* value = values_.Floats(0, name);
      if (value == nullptr || !values_.IsStable(name)) return;
      const int64_t width = value->dims()[1];
      if (width != values_.Floats(0, qkv[0])->dims()[1]) return;
      if (width != 32 * heads && width != 64 * heads) return;
      if (type_ == DataType::kFloat16 && !LayersSinceNorm(name)) return;
    }
    if (const std::optional<int> since = LayersSinceNorm(qkv[2]))
      layers_since_norm_[op.Output("Out")[0]] = *since;
    for (const std::string& name : qkv) half_reads_.insert({name, i});
    attentions_[i] = JoinProjections(qkv);
  }

  // The layers that give Q, K and V, if one GEMM can do for all three.
  std::vector<DenseLayer> JoinProjections(const Names& qkv) {
    std::vector<DenseLayer> three;
    for (const std::string& name : qkv) {
      if (!layer_of_.contains(name) || !values_.OnlyReader(0, name)) return {};
      const DenseLayer& layer = three.emplace_back(layers_.at(layer_of_.at(name)));
      if (layer.input != three[0].input || layer.transposed != three[0].transposed ||
          layer.bias.size() != three[0].bias.size() || !layer.activation.empty()) {
        return {};
      }
    }
    for (const std::string& name : qkv) absorbed_.insert(layer_of_.at(name));
    return three;
  }

  void ChooseNorm(size_t i) {
    const OpDesc& op = old_ops_[i];
    if (op.type != "layer_norm") return;
    Norm norm = {&op, op.Input("X")[0]};
    const LoDTensor* x = values_.Floats(0, norm.x);
    if (x == nullptr || !values_.IsStable(norm.x) || !values_.IsStable(op.Output("Y")[0])) return;
    const int last = x->dims().rank() - 1;
    const int64_t width = x->dims()[last];
    if (x->dims().Axis(AttrOf<int>(op, "begin_norm_axis")) != last || width < 4 || width > 1024 ||
        width % 4 != 0 || !IsUnused(op.Output("Mean")) || !IsUnused(op.Output("Variance"))) {
      return;
    }
    for (const std::string& name : op.Reads()) {
      if (name != norm.x && !values_.IsConstantParameter(0, name)) return;
    }
    const std::vector<OpPosition>& writers = values_.use_def.Writers(norm.x);
    if (!writers.empty() && writers[0].block == 0 && !norms_.contains(writers[0].index) &&
        TakeResidual(writers[0].index, norm)) {
      norms_[writers[0].index] = norm;
      absorbed_.insert(i);
    } else if (ReadersOf(op.Output("Y")[0]).half) {
      norms_[i] = norm;
    }
  }

  // Only sequences are sure not to be broadcast.
  bool TakeResidual(size_t i, Norm& norm) {
    const OpDesc& add = old_ops_[i];
    if (add.type != "elementwise_add") return false;
    std::string x = add.Input("X")[0], branch = add.Input("Y")[0];
    if (!layer_of_.contains(branch)) std::swap(x, branch);
    if (!layer_of_.contains(branch) || x == branch) return false;
    const LoDTensor *a = values_.Floats(0, x), *b = values_.Floats(0, branch);
    if (a == nullptr || a->dims() != b->dims() || a->NumLevels() == 0 ||
        a->NumLevels() != b->NumLevels()) {
      return false;
    }
    norm.sum = values_.OnlyReader(0, norm.x) ? Names() : Names{norm.x};
    norm.x = x;
    norm.branch = {branch};
    half_reads_.insert({branch, i});
    return true;
  }

  bool IsUnused(const Names& names) const {
    return std::ranges::all_of(names, [&](const std::string& name) {
      return name == kEmptyName ||
             (values_.IsTemporary(name) && values_.use_def.Readers(name).empty());
    });
  }

  struct Readers {
    bool half = false;
    bool wide = false;
  };
  Readers ReadersOf(const std::string& name) const {
    Readers readers = {.wide = !values_.IsTemporary(name)};
    for (const OpPosition at : values_.use_def.Readers(name))
      (at.block == 0 && half_reads_.contains({name, at.index}) ? readers.half : readers.wide) =
          true;
    return readers;
  }

  // What replaces them.

  void Emit(std::string_view type, std::vector<Slot> inputs, std::vector<Slot> outputs,
            OpDesc::Attributes attrs) {
    attrs.emplace_back(kStandsFor, old_ops_[index_].Where());
    block_.ops.push_back(
        {BuiltInType(type), std::move(inputs), std::move(outputs), std::move(attrs)});
  }

  std::string NewHalf(const std::string& name) {
    return halves_[name] = block_.AddVar({Format("{}@{}", name, type_)}).name;
  }

  std::string Half(const std::string& name) {
    if (!halves_.contains(name))
      Emit("cast", {{"X", {name}}}, {{"Out", {NewHalf(name)}}}, {{"out_dtype", type_}});
    return halves_.at(name);
  }

  std::string EmitLayers(const std::vector<DenseLayer>& layers) {
    const DenseLayer& first = layers[0];
    Names weights, biases;
    for (const DenseLayer& layer : layers) {
      weights.push_back(layer.weight);
      biases.insert(biases.end(), layer.bias.begin(), layer.bias.end());
    }
    const bool widens = ReadersOf(first.output).wide;
    std::string out = widens ? first.output : NewHalf(first.output);
    Emit("@half_fc", {{"Input", {Half(first.input)}}, {"W", weights}, {"Bias", biases}},
         {{"Out", {out}}},
         {{"transposed", first.transposed}, {"widens", widens}, {"activation", first.activation}});
    return out;
  }

  void EmitAttention(const OpDesc& op, const std::vector<DenseLayer>& projections) {
    const Names qkv = !projections.empty() ? Names{EmitLayers(projections)}
                                           : Names{Half(op.Input("Q")[0]), Half(op.Input("K")[0]),
                                                   Half(op.Input("V")[0])};
    const std::string& out = op.Output("Out")[0];
    Emit("@half_attention", {{"QKV", qkv}, {"PositionBias", op.Input("PositionBias")}},
         {{"Out", {NewHalf(out)}}},
         {{"num_heads", AttrOf<int>(op, "num_heads")},
          {"window", AttrOf<int>(op, "window")},
          {"scale", AttrOf<double>(op, "scale")}});
    if (ReadersOf(out).wide)
      Emit("cast", {{"X", {Half(out)}}}, {{"Out", {out}}}, {{"out_dtype", DataType::kFloat32}});
  }

  void EmitNorm(const Norm& norm) {
    const OpDesc& op = *norm.op;
    const std::string& y = op.Output("Y")[0];
    const Readers readers = ReadersOf(y);
    Emit("@residual_norm",
         {{"X", {norm.x}},
          {"Branch", norm.branch.empty() ? Names() : Names{Half(norm.branch[0])}},
          {"Scale", op.Input("Scale")},
          {"Bias", op.Input("Bias")}},
         {{"Sum", norm.sum},
          {"Y", readers.wide ? Names{y} : Names()},
          {"HalfY", readers.half ? Names{NewHalf(y)} : Names()}},
         {{"epsilon", AttrOf<double>(op, "epsilon")}, {"dtype", type_}});
  }

  const ProgramDesc before_;
  const Ops& old_ops_;
  const Values values_;
  BlockDesc& block_;
  const DataType type_;

  // By the index of the operator that each replaces.
  std::map<size_t, DenseLayer> layers_;
  std::map<size_t, std::vector<DenseLayer>> attentions_;
  std::map<size_t, Norm> norms_;
  std::set<size_t> absorbed_;

  std::map<std::string, size_t> layer_of_;
  std::map<std::string, int> layers_since_norm_;
  std::set<std::pair<std::string, size_t>> half_reads_;
  std::map<std::string, std::string> halves_;
  size_t index_ = 0;
};

}  // namespace

void UseMixedPrecision(ProgramDesc& program, DataType type, const NameSet& kept,
                       bool differentiated) {
  if (differentiated) return;
  RemoveInactiveDropout(program, kept);
  TransformerHalver(program, type, kept).Run();
}

}  // namespace lodflow
