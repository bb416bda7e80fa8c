#include "compiler/precision/transformer_patterns.h"

#include <algorithm>

#include "compiler/analysis/properties.h"

namespace lodflow {
namespace {

class PatternFinder : TransformerPatterns {
 public:
  PatternFinder(const Values& values, DataType type, bool differentiated)
      : values_(values),
        ops_(values.use_def.program().blocks[0].ops),
        type_(type),
        differentiated_(differentiated) {}

  TransformerPatterns Find() && {
    for (size_t i = 0; i < ops_.size(); ++i) {
      FindLayer(i);
      if (ops_[i].type == "sequence_attention") FindAttention(i);
      if (ops_[i].type == "elementwise_mul") FindGate(i);
      if (ops_[i].type == "layer_norm") layers_since_norm_[ops_[i].Output("Y")[0]] = 0;
    }
    for (size_t i = 0; i < ops_.size(); ++i) {
      if (ops_[i].type == "layer_norm") FindNorm(i);
    }
    return std::move(static_cast<TransformerPatterns&>(*this));
  }

 private:
  // Questions about values.

  // With a gradient, a value that the caller sees must get all of its own.
  bool MayHalve(const std::string& name) const {
    return differentiated_ ? values_.IsTemporary(name) : values_.IsStable(name);
  }

  bool IsUnused(const Names& names) const {
    return std::ranges::all_of(names, [&](const std::string& name) {
      return name == kEmptyName ||
             (values_.IsTemporary(name) && values_.use_def.Readers(name).empty());
    });
  }

  // The operator of this type that writes a temporary with one reader.
  std::optional<size_t> Source(const std::string& name, std::string_view type) const {
    const std::vector<OpPosition>& writers = values_.use_def.Writers(name);
    if (writers.empty() || writers[0].block != 0 || !values_.OnlyReader(0, name)) return {};
    return ops_[writers[0].index].type == type ? std::optional(writers[0].index) : std::nullopt;
  }

  const DenseLayer* LayerOf(const std::string& name) const {
    const auto found = layer_of_.find(name);
    return found != layer_of_.end() ? &std::get<DenseLayer>(replacements.at(found->second))
                                    : nullptr;
  }

  // The split that cuts a layer's rows into these equal parts, and for nothing else.
  std::optional<size_t> SplitInto(const Names& parts) const {
    const std::optional<size_t> split = Source(parts[0], "split");
    if (!split || ops_[*split].Output("Out") != parts || ops_[*split].Reads().size() != 1)
      return {};
    const DenseLayer* layer = LayerOf(ops_[*split].Input("X")[0]);
    const bool fits =
        layer != nullptr && values_.OnlyReader(0, layer->output) &&
        std::ranges::all_of(parts, [&](const std::string& part) {
          return Source(part, "split") &&
                 values_.Floats(0, part)->dims().back() * std::ssize(parts) == layer->width;
        });
    return fits ? split : std::nullopt;
  }

  // Whether no gradient can go through it.
  bool IsConstant(const std::string& name, int depth = 0) const {
    const Variable& value = values_.use_def.ValueOf(0, name);
    if (value.Holds<Tensor>() && !IsFloat(value.Get<Tensor>().dtype())) return true;
    const std::vector<OpPosition>& writers = values_.use_def.Writers(name);
    return depth < 8 && writers.size() == 1 && writers[0].block == 0 && values_.IsTemporary(name) &&
           std::ranges::all_of(ops_[writers[0].index].Reads(), [&](const std::string& read) {
             return IsConstant(read, depth + 1);
           });
  }

  bool FeedsTransformer(const std::string& name, int steps = 2) const {
    return std::ranges::any_of(values_.use_def.Readers(name), [&](OpPosition at) {
      const OpDesc& op = values_.use_def.OpAt(at);
      if (op.type == "sequence_attention" || (op.type == "layer_norm" && steps < 2)) return true;
      const bool passes_on = op.type == "dropout" || op.type == "elementwise_add" ||
                             op.type == "split" || op.type == "rotary_embedding";
      return passes_on && steps > 0 && FeedsTransformer(op.Output("Out")[0], steps - 1);
    });
  }

  void Inherit(const std::string& name, const std::string& source) {
    if (layers_since_norm_.contains(source))
      layers_since_norm_[name] = layers_since_norm_.at(source);
  }

  // Patterns.

  void FindLayer(size_t i) {
    const std::optional<DenseLayer> layer = values_.DenseLayerAt({0, i});
    if (!layer || !values_.IsStable(layer->input) || !MayHalve(layer->output)) return;
    const auto suits = [](int64_t size) { return size >= 64 && size % 8 == 0; };
    if (!suits(layer->depth) || !suits(layer->width)) return;
    if (layer->activation == "sigmoid" || layer->activation == "tanh") return;
    if (const auto since = layers_since_norm_.find(layer->input);
        since != layers_since_norm_.end() && since->second < 2) {
      layers_since_norm_[layer->output] = since->second + 1;
    } else if (type_ != DataType::kBFloat16 || !FeedsTransformer(layer->output)) {
      return;
    }
    replacements[i] = *layer;
    layer_of_[layer->output] = i;
    half_readers[layer->input].insert(i);
    if (layer->gelu) absorbed.insert(*layer->gelu);
  }

  void FindGate(size_t i) {
    const std::string& output = ops_[i].Output("Out")[0];
    const std::optional<size_t> gelu = Source(ops_[i].Input("X")[0], "gelu");
    if (!gelu || !MayHalve(output)) return;
    const std::optional<size_t> split =
        SplitInto({ops_[*gelu].Input("X")[0], ops_[i].Input("Y")[0]});
    if (!split) return;
    const std::string& input = ops_[*split].Input("X")[0];
    replacements[i] = Gate{input, output};
    absorbed.insert({*gelu, *split});
    half_readers[input].insert(*split);
    Inherit(output, input);
  }

  void FindAttention(size_t i) {
    const OpDesc& op = ops_[i];
    const bool drops = AttrOf<double>(op, "dropout_prob") > 0 && !AttrOf<bool>(op, "is_test");
    if (AttrOf<bool>(op, "causal") || (drops && !differentiated_) ||
        !MayHalve(op.Output("Out")[0]) || !IsUnused(op.Output("LogSumExp")) ||
        !IsUnused(op.Output("Seed"))) {
      return;
    }
    const Names qkv = {op.Input("Q")[0], op.Input("K")[0], op.Input("V")[0]};
    const int64_t heads = AttrOf<int>(op, "num_heads");
    for (const std::string& name : qkv) {
      const LoDTensor* value = values_.Floats(0, name);
      if (value == nullptr || !values_.IsStable(name)) return;
      const int64_t width = value->dims()[1];
      if (width != values_.Floats(0, qkv[0])->dims()[1]) return;
      if (width != 32 * heads && width != 64 * heads) return;
    }
    Attention attention = {&op};
    if (JoinProjections(qkv, attention) || JoinRotatedProjections(qkv, attention)) {
      Inherit(op.Output("Out")[0], attention.projections[0].output);
    } else {
      const auto is_bounded = [&](const auto& name) { return layers_since_norm_.contains(name); };
      if (type_ == DataType::kFloat16 && !std::ranges::all_of(qkv, is_bounded)) return;
      for (const std::string& name : qkv) half_readers[name].insert(i);
      Inherit(op.Output("Out")[0], qkv[2]);
    }
    replacements[i] = attention;
  }

  bool JoinProjections(const Names& qkv, Attention& attention) {
    const std::optional<size_t> split = SplitInto(qkv);
    std::vector<DenseLayer> layers;
    for (const std::string& name : split ? ops_[*split].Input("X") : qkv) {
      if (LayerOf(name) == nullptr || !values_.OnlyReader(0, name)) return false;
      const DenseLayer& layer = layers.emplace_back(*LayerOf(name));
      if (layer.input != layers[0].input || layer.transposed != layers[0].transposed ||
          layer.bias.size() != layers[0].bias.size() || !layer.activation.empty() ||
          (!split && std::ranges::count(qkv, name) > 1)) {
        return false;
      }
    }
    if (split) absorbed.insert(*split);
    for (const DenseLayer& layer : layers) {
      const size_t index = layer_of_.at(layer.output);
      absorbed.insert(index);
      if (&layer != layers.data()) half_readers[layer.input].erase(index);
    }
    attention.projections = layers;
    return true;
  }

  bool JoinRotatedProjections(const Names& qkv, Attention& attention) {
    const auto q = Source(qkv[0], "rotary_embedding"), k = Source(qkv[1], "rotary_embedding");
    if (!q || !k) return false;
    const int64_t head_width =
        values_.Floats(0, qkv[0])->dims()[1] / AttrOf<int>(*attention.op, "num_heads");
    for (const char* slot : {"Cos", "Sin"}) {
      const std::string& angles = ops_[*q].Input(slot)[0];
      if (angles != ops_[*k].Input(slot)[0] || !values_.IsStable(angles) ||
          2 * values_.Floats(0, angles)->dims()[1] != head_width ||
          (differentiated_ && !IsConstant(angles))) {
        return false;
      }
    }
    if (!JoinProjections({ops_[*q].Input("X")[0], ops_[*k].Input("X")[0], qkv[2]}, attention))
      return false;
    attention.rotation = &ops_[*q];
    absorbed.insert({*q, *k});
    return true;
  }

  void FindNorm(size_t i) {
    const OpDesc& op = ops_[i];
    Norm norm = {&op, op.Input("X")[0]};
    const LoDTensor* x = values_.Floats(0, norm.x);
    if (x == nullptr || !values_.IsStable(norm.x) || !MayHalve(op.Output("Y")[0])) return;
    const int64_t width = x->dims().back();
    if (x->dims().Axis(AttrOf<int>(op, "begin_norm_axis")) != x->dims().rank() - 1 || width < 4 ||
        width > 1024 || width % 4 != 0 || !IsUnused(op.Output("Mean")) ||
        !IsUnused(op.Output("Variance"))) {
      return;
    }
    for (const std::string& name : op.Reads()) {
      if (name != norm.x && !values_.IsConstantParameter(0, name)) return;
    }
    const std::vector<OpPosition>& writers = values_.use_def.Writers(norm.x);
    if (!writers.empty() && writers[0].block == 0 && !replacements.contains(writers[0].index) &&
        TakeResidual(writers[0].index, norm)) {
      replacements[writers[0].index] = norm;
      absorbed.insert(i);
    } else if (half_readers.contains(op.Output("Y")[0])) {
      replacements[i] = norm;
    }
  }

  std::optional<size_t> FusibleDropout(const std::string& name) const {
    const std::optional<size_t> index = Source(name, "dropout");
    if (!index || !differentiated_) return {};
    const OpDesc& op = ops_[*index];
    const bool fuses = op.Reads().size() == 1 && IsUnused(op.Output("Mask")) &&
                       !AttrOf<bool>(op, "is_test") && !AttrOf<bool>(op, "fix_seed") &&
                       AttrOf<double>(op, "dropout_prob") < 1 &&
                       AttrOf<std::string>(op, "dropout_implementation") == "upscale_in_train";
    return fuses ? index : std::nullopt;
  }

  bool TakeResidual(size_t i, Norm& norm) {
    if (ops_[i].type != "elementwise_add" || !MayHalve(norm.x)) return false;
    const Names terms = ops_[i].Reads();
    // Only sequences are sure not to be broadcast.
    const LoDTensor *a = values_.Floats(0, terms[0]), *b = values_.Floats(0, terms[1]);
    if (a == nullptr || b == nullptr || terms[0] == terms[1] || a->dims() != b->dims() ||
        a->NumLevels() == 0 || a->NumLevels() != b->NumLevels()) {
      return false;
    }
    for (const int k : {1, 0}) {
      const std::optional<size_t> dropout = FusibleDropout(terms[k]);
      const std::string& branch = dropout ? ops_[*dropout].Input("X")[0] : terms[k];
      if (LayerOf(branch) == nullptr) continue;
      if (!values_.OnlyReader(0, norm.x)) norm.sum = {norm.x};
      norm.x = terms[1 - k];
      norm.branch = {branch};
      half_readers[branch].insert(dropout.value_or(i));
      if (!dropout) return true;
      norm.dropout_prob = AttrOf<double>(ops_[*dropout], "dropout_prob");
      absorbed.insert(*dropout);
      return true;
    }
    return false;
  }

  const Values& values_;
  const Ops& ops_;
  const DataType type_;
  const bool differentiated_;
  std::map<std::string, size_t> layer_of_;
  std::map<std::string, int> layers_since_norm_;
};

}  // namespace

TransformerPatterns FindTransformerPatterns(const Values& values, DataType type,
                                            bool differentiated) {
  return PatternFinder(values, type, differentiated).Find();
}

}  // namespace lodflow
