#include "onnx/import/emitter.h"

#include "compiler/analysis/partial_evaluation.h"
#include "framework/analysis/dead_code.h"
#include "framework/origin.h"
#include "framework/registry.h"

namespace lodflow::onnx::importing {
namespace {

thread_local Emitter* current_emitter = nullptr;

// A constant that the model does not hold, such as a mask, is kept only up to this size.
constexpr int64_t kMaxGeneratedElements = 1 << 16;

// A parameter's name is also that of its file.
std::string PlainName(const std::string& text) {
  std::string name = text.substr(text.size() - std::min<size_t>(text.size(), 100));
  std::ranges::replace_if(
      name, [](unsigned char c) { return c > 127 || (!isalnum(c) && c != '.'); }, '_');
  name.erase(0, name.find_first_not_of("._"));
  return name.empty() ? "value" : name;
}

void CheckName(const std::string& name) {
  LODFLOW_CHECK(!name.empty() && name != kEmptyName && !ForwardName(name),
                "an input or output cannot have the name '{}'", name);
}

template <class T>
void AppendBytes(std::string& key, const T* items, size_t count) {
  key.append(reinterpret_cast<const char*>(&count), sizeof count);
  if (count > 0) key.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

// Equal only for operators that compute the same.
std::string KeyOf(const OpDesc& desc) {
  std::string key;
  const auto add = [&](const std::string& text) { AppendBytes(key, text.data(), text.size()); };
  add(desc.type);
  for (const Slot& slot : desc.inputs) {
    add(slot.name);
    std::ranges::for_each(slot.arguments, add);
  }
  for (const Slot& slot : desc.outputs) add(slot.name);
  for (const auto& [name, value] : desc.attrs) {
    add(name);
    AppendBytes(key, value.integers.data(), value.integers.size());
    AppendBytes(key, value.reals.data(), value.reals.size());
    std::ranges::for_each(value.strings, add);
  }
  return key;
}

// An operator that is not yet in the program. It knows its operands by their numbers.
struct Draft {
  Draft(const std::string& type, const Operands& inputs, OpDesc::Attributes attrs,
        const std::vector<std::string_view>& outputs)
      : desc{BuiltInType(type), {}, {}, std::move(attrs)} {
    for (const Operand& input : inputs) {
      Names numbers;
      for (const Value& value : input.values) {
        numbers.push_back(std::to_string(operands.size()));
        operands.push_back(value);
      }
      if (!numbers.empty()) desc.SetInput(input.slot, std::move(numbers));
    }
    for (const std::string_view slot : outputs) desc.SetOutput(slot, {"result"});
    op = FoldOverrides(desc, Tensors());
  }

  const Value& operator[](const std::string& number) const { return operands[std::stoul(number)]; }
  ValueLookup Tensors() const {
    return [this](const std::string& number) { return &(*this)[number].facts().tensor; };
  }

  // The operands whose elements it copies, or casts from one integer type to another.
  Values Copied(DataType result) const {
    const auto is_size = [](DataType t) { return t == DataType::kInt32 || t == DataType::kInt64; };
    if (desc.type == BuiltInType("cast") && is_size(operands[0].dtype()) && is_size(result))
      return operands;
    Values copied;
    for (const InputSlot slot : op->Copies()) {
      for (int i = 0; i < slot.size; ++i)
        copied.push_back((*this)[op->arguments()[slot.first + i].name]);
    }
    return copied;
  }

  // What it does to the known elements of shapes. Nothing, if it computes with them.
  Tensor MoveElements(const Values& copied) {
    Batch known;
    for (const std::string& number : desc.Reads()) {
      const Value::Facts& facts = (*this)[number].facts();
      const bool partial =
          facts.elements.has_memory() && std::ranges::count(copied, (*this)[number]) > 0;
      if (!partial && !facts.tensor.has_memory()) return {};
      known[number] = partial ? LoDTensor(facts.elements) : facts.tensor;
    }
    return ComputeResults(desc, std::move(op),
                          [&](const std::string& number) { return &known.at(number); })[0];
  }

  OpDesc desc;
  Values operands;
  std::unique_ptr<Operator> op;
};

}  // namespace

Emitter::Emitter(NameSet reserved)
    : outer_(std::exchange(current_emitter, this)), taken_(std::move(reserved)) {}

Emitter::~Emitter() { current_emitter = outer_; }

Emitter& Emitter::Current() { return *current_emitter; }

void Emitter::SetOrigin(std::string where, const std::string& hint) {
  where_ = std::move(where);
  hint_ = hint;
}

// The number also keeps a name from looking like that of a model's own file.
std::string Emitter::NewName(const std::string& hint) {
  const std::string plain = PlainName(hint);
  while (true) {
    std::string name = Format("{}.{}", plain, name_counts_[plain]++);
    if (!taken_.contains(name)) return name;
  }
}

std::string Emitter::NameOf(const Value& value) {
  const Value::Facts& facts = value.facts();
  if (!value.is_constant()) return facts.name;
  // Passes see what is written in the program, such as indices. Weights are parameters.
  const bool written = value.numel() <= (IsFloat(value.dtype()) ? 1 : kSmallConstant);
  const Dims dims = value.dims().AtLeast1D();
  std::string key = Format("{}{}", value.dtype(), dims);
  const std::byte* address = facts.tensor.raw_data();
  written ? AppendBytes(key, address, facts.tensor.bytes()) : AppendBytes(key, &address, 1);
  std::string& name = constant_names_[key];
  if (!name.empty()) return name;
  name = NewName(facts.name.empty() ? hint_ : facts.name);
  if (written) {
    constants_.push_back(ConstantOperator(name, facts.tensor));
  } else {
    parameters_[name] = facts.tensor;
    program_.blocks[0].AddVar({name, VarDesc::Kind::kTensor, value.dtype(), dims, 0, true});
  }
  return name;
}

Value Emitter::Input(const std::string& name, DataType dtype, const Dims& dims) {
  CheckName(name);
  LODFLOW_CHECK(!program_.blocks[0].FindVar(name), "it is listed twice");
  inputs_.push_back(name);
  program_.blocks[0].AddVar({name, VarDesc::Kind::kTensor, dtype, dims.AtLeast1D()});
  return Value({name, LoDTensor(Tensor(dtype, dims))});
}

Values Emitter::Emit(const std::string& type, Operands inputs, OpDesc::Attributes attrs,
                     const std::vector<std::string_view>& outputs) {
  Draft draft(type, inputs, std::move(attrs), outputs);
  std::vector<LoDTensor> tensors = InferResults(*draft.op, draft.Tensors());
  const int64_t count = CountElements(tensors);
  int64_t given = 0;
  for (const Value& operand : draft.operands) given += operand.is_constant() ? operand.numel() : 0;
  Values results;
  if (count != kUnknown &&
      count <= std::min(folding_budget_, std::max(kMaxGeneratedElements, 4 * given)) &&
      IsConstant(*draft.op, draft.Tensors())) {
    folding_budget_ -= count;
    const std::string hint = draft.operands.empty() ? "" : draft.operands[0].facts().name;
    for (LoDTensor& tensor : ComputeResults(draft.desc, std::move(draft.op), draft.Tensors()))
      results.emplace_back(Value::Facts{hint, std::move(tensor)});
    return results;
  }

  Value::Facts facts;
  const bool random = draft.op->IsRandom();
  const Values copied = draft.Copied(tensors[0].dtype());
  const auto is_zero = [](const Value& value) { return value.facts().zeros || value.IsAll(0); };
  facts.zeros = !copied.empty() && std::ranges::all_of(copied, is_zero);
  if (!copied.empty() && count >= 0 && count <= 2 * Dims::kMaxRank) {
    facts.elements = draft.MoveElements(copied);
    if (facts.elements.has_memory() &&
        std::ranges::count(ElementsAs<double>(facts.elements), Value::kOpenElement) == 0) {
      return {Constant(facts.elements)};
    }
  }

  OpDesc& desc = draft.desc;
  for (Slot& slot : desc.inputs) {
    for (std::string& name : slot.arguments) name = NameOf(draft[name]);
  }
  std::string key = KeyOf(desc);
  for (const auto& earlier : emitted_) {
    if (const auto found = earlier.find(key); found != earlier.end() && !random)
      return found->second;
  }
  facts.source = &operations_.emplace_back(Operation{type, std::move(inputs), desc.attrs});
  for (size_t i = 0; i < outputs.size(); ++i) {
    desc.SetOutput(outputs[i], {facts.name = NewName(hint_)});
    facts.tensor = std::move(tensors[i]);
    results.emplace_back(facts);
  }
  desc.SetAttr(kStandsFor, where_);
  program_.blocks[block_].ops.push_back(std::move(desc));
  return emitted_.back()[std::move(key)] = results;
}

Value Emitter::NewVariable(DataType dtype, const Dims& dims) {
  return Value({NewName(hint_), LoDTensor(Tensor(dtype, dims))});
}

void Emitter::Append(const std::string& type, const Operands& inputs, const Operands& outputs,
                     OpDesc::Attributes attrs) {
  OpDesc desc = {BuiltInType(type), {}, {}, std::move(attrs)};
  for (const Operand& input : inputs) desc.SetInput(input.slot, {NameOf(input.values.at(0))});
  for (const Operand& output : outputs) desc.SetOutput(output.slot, {NameOf(output.values.at(0))});
  desc.SetAttr(kStandsFor, where_);
  program_.blocks[block_].ops.push_back(std::move(desc));
}

Attribute Emitter::Block(const std::function<void()>& body) {
  const Attribute block = Attribute::Block(static_cast<int>(program_.blocks.size()));
  program_.blocks.emplace_back().parent = block_;
  InBlock(block, body);
  return block;
}

void Emitter::InBlock(const Attribute& block, const std::function<void()>& body) {
  struct Leave {
    ~Leave() {
      emitter.block_ = block;
      emitter.emitted_.pop_back();
      emitter.SetOrigin(std::move(where), hint);
    }
    Emitter& emitter;
    int block;
    std::string where, hint;
  };
  emitted_.emplace_back();
  const Leave leave = {*this, std::exchange(block_, static_cast<int>(block.integers[0])), where_,
                       hint_};
  body();
}

std::pair<ProgramDesc, Batch> Emitter::Finish(
    const std::vector<std::pair<std::string, Value>>& outputs) {
  NameSet roots;
  for (const auto& [name, value] : outputs) {
    CheckName(name);
    // An input is passed on as it is.
    if (!roots.insert(name).second || std::ranges::count(inputs_, name) > 0) continue;
    where_ = Format("output '{}'", name);
    Append(value.rank() == 0 ? "to_scalar" : "assign", {{"X", value}}, {{"Out", Value({name})}});
  }
  Ops& ops = program_.blocks[0].ops;
  ops.insert(ops.begin(), constants_.begin(), constants_.end());
  RemoveUnusedBlocks(program_);
  LinkBlocks(program_);
  DeclareVariables(program_);
  RemoveDeadOperators(program_, roots);
  RemoveUnusedBlocks(program_);
  RemoveUnusedVariables(program_, {inputs_.begin(), inputs_.end()});
  std::erase_if(parameters_,
                [&](const auto& entry) { return !program_.blocks[0].FindVar(entry.first); });

  // The model's own names may be those that the two lists usually have.
  const auto holder = [&](const std::string& usual) {
    return taken_.contains(usual) ? NewName(usual) : usual;
  };
  const Names feed = {holder("feed")}, fetch = {holder("fetch")};
  Ops feeds;
  for (const std::string& name : inputs_)
    feeds.push_back({"feed", {{"X", feed}}, {{"Out", {name}}}});
  Ops& all = program_.blocks[0].ops;
  all.insert(all.begin(), feeds.begin(), feeds.end());
  for (const auto& [name, value] : outputs) {
    if (roots.erase(name) > 0) all.push_back({"fetch", {{"X", {name}}}, {{"Out", fetch}}});
  }
  return {std::move(program_), std::move(parameters_)};
}

Value Emit(const std::string& type, Operands inputs, OpDesc::Attributes attrs) {
  return Emitter::Current().Emit(type, std::move(inputs), std::move(attrs), {"Out"})[0];
}

}  // namespace lodflow::onnx::importing
