#include "compiler/passes/fuse_copies.h"

#include <numeric>
#include <unordered_map>

#include "compiler/analysis/partial_evaluation.h"
#include "framework/analysis/use_def.h"
#include "framework/origin.h"
#include "framework/registry.h"
#include "operators/fusion/copies.h"

namespace lodflow {
namespace {

// Beyond this, an operator's own cost is small beside that of its copy.
constexpr int64_t kSmallTensor = 1 << 14;
constexpr int64_t kMaxCopiedElements = 1 << 18;

// Covers the elements that come from one source with few blocks, greedily.
class BlockFinder {
 public:
  explicit BlockFinder(int64_t source) : run_{source} {}

  void Add(int64_t from, int64_t to) {
    if (run_.columns == 1) {
      run_.from.step = from - run_.from.first;
      run_.to.step = to - run_.to.first;
    }
    if (run_.columns > 0 && from == run_.from.first + run_.columns * run_.from.step &&
        to == run_.to.first + run_.columns * run_.to.step) {
      ++run_.columns;
      return;
    }
    EndRun();
    run_ = {run_.source, 1, 1, {from, 0, 0}, {to, 0, 0}};
  }

  std::vector<StridedBlock> Finish() {
    EndRun();
    return std::move(blocks_);
  }

 private:
  void EndRun() {
    if (run_.columns > 0 && (blocks_.empty() || !Extend(blocks_.back()))) blocks_.push_back(run_);
  }

  bool Extend(StridedBlock& block) const {
    if (run_.columns != block.columns || run_.from.step != block.from.step ||
        run_.to.step != block.to.step) {
      return false;
    }
    const int64_t from = run_.from.first - block.from.first, to = run_.to.first - block.to.first;
    if (block.rows == 1) {
      block.from.pitch = from;
      block.to.pitch = to;
    }
    if (from != block.rows * block.from.pitch || to != block.rows * block.to.pitch) return false;
    ++block.rows;
    return true;
  }

  StridedBlock run_;
  std::vector<StridedBlock> blocks_;
};

class CopyFuser {
 public:
  CopyFuser(ProgramDesc& program, int64_t limit)
      : program_(program), use_def_(program), limit_(limit) {}

  void Run(const NameSet& kept) {
    const Ops& ops = program_.blocks[0].ops;
    for (index_ = 0; index_ < ops.size(); ++index_) {
      OpDesc op = ops[index_];
      if (!op.SubBlock() && Defer(op)) continue;
      for (const std::string& name : use_def_.AccessAt({0, index_}).reads) {
        const std::string holder = WriteOut(name, !op.SubBlock());
        if (holder != name) op.RenameInputs(name, holder);
      }
      fused_.push_back(std::move(op));
    }
    for (const std::string& name : kept) WriteOut(name, false);
    program_.blocks[0].ops = std::move(fused_);
  }

 private:
  // The number of an element is that of its source times kMaxCopiedElements, plus its position.
  // Source 0 stands for zeros.
  struct Numbered {
    LoDTensor numbers;
    std::string some_source;
    std::string where;
    bool written;
  };

  // Null unless the variable keeps a small value, of one known shape, from here on.
  const LoDTensor* SmallValue(const std::string& name) const {
    const Variable& value = use_def_.ValueOf(0, name);
    if (!value.Holds<LoDTensor>() || use_def_.IsMixed(0, name)) return nullptr;
    const auto& tensor = value.Get<LoDTensor>();
    const bool small = tensor.numel() > 0 && tensor.numel() <= limit_;
    const bool lasts = use_def_.IsUnchanged(name, 0, index_ + 1, program_.blocks[0].ops.size());
    return small && lasts && tensor.NumLevels() == 0 && !tensor.dims().is_scalar() ? &tensor
                                                                                   : nullptr;
  }

  const Numbered* NumberedValue(const std::string& name) {
    if (const auto found = numbered_.find(name); found != numbered_.end()) return &found->second;
    const LoDTensor* value = SmallValue(name);
    if (value == nullptr || std::ssize(sources_) >= INT32_MAX / kMaxCopiedElements) return nullptr;
    LoDTensor numbers(Tensor(DataType::kInt32, value->dims()));
    auto* first = reinterpret_cast<int32_t*>(numbers.Allocate(HostAllocator()));
    std::iota(first, first + numbers.numel(), std::ssize(sources_) * kMaxCopiedElements);
    sources_.push_back(name);
    return &(numbered_[name] = {numbers, name, "", true});
  }

  std::optional<LoDTensor> ConstantValue(const std::string& name) const {
    const std::vector<OpPosition>& writers = use_def_.Writers(name);
    if (writers.size() != 1 || writers[0].block != 0) return std::nullopt;
    const OpDesc& writer = use_def_.OpAt(writers[0]);
    if (writer.type != BuiltInType("assign_value")) return std::nullopt;
    return ComputeResults(writer, Instantiate(writer), {})[0];
  }

  bool Defer(const OpDesc& desc) {
    const Names results = desc.Writes();
    if (results.size() != 1 || use_def_.Writers(results[0]).size() != 1 ||
        !SmallValue(results[0]) || program_.blocks[0].FindVar(results[0])->persistable) {
      return false;
    }
    std::unique_ptr<Operator> op = Instantiate(desc);
    Batch inputs;
    std::string some_source;
    for (const InputSlot slot : op->Copies()) {
      for (int i = slot.first; i < slot.first + slot.size; ++i) {
        const Numbered* input = NumberedValue(op->arguments()[i].name);
        if (input == nullptr) return false;
        inputs[op->arguments()[i].name] = input->numbers;
        some_source = input->some_source;
      }
    }
    if (inputs.empty() || !AddOtherInputs(*op, inputs)) return false;
    const ValueLookup lookup = [&](const std::string& name) { return &inputs.at(name); };
    numbered_[results[0]] = {ComputeResults(desc, std::move(op), lookup)[0], some_source,
                             desc.Where(), false};
    return true;
  }

  // Indices and the like must be constant, and must not be copied themselves.
  bool AddOtherInputs(const Operator& op, Batch& inputs) const {
    const std::vector<InputSlot> copied = op.Copies();
    for (const Schema::SlotSpec& slot : op.schema().slots) {
      const auto is_this = [&](InputSlot other) { return other.first == slot.first; };
      if (slot.is_output || std::ranges::any_of(copied, is_this)) continue;
      for (int i = slot.first; i < slot.first + slot.size; ++i) {
        const std::optional<LoDTensor> constant = ConstantValue(op.arguments()[i].name);
        if (!constant || !inputs.emplace(op.arguments()[i].name, *constant).second) return false;
      }
    }
    return true;
  }

  OpDesc CopyOperator(const std::string& name, const Numbered& value) const {
    Names inputs;
    std::map<int64_t, BlockFinder> finders;
    const auto* numbers = value.numbers.data<int32_t>();
    for (int64_t i = 0, count = value.numbers.numel(); i < count;) {
      const int64_t source = numbers[i] / kMaxCopiedElements;
      const auto [finder, fresh] =
          finders.try_emplace(source, source > 0 ? std::ssize(inputs) : -1);
      if (fresh && source > 0) inputs.push_back(sources_[source]);
      for (; i < count && numbers[i] / kMaxCopiedElements == source; ++i)
        finder->second.Add(numbers[i] % kMaxCopiedElements, i);
    }
    if (inputs.empty()) inputs = {value.some_source};  // It gives the type.
    std::vector<StridedBlock> blocks;
    for (auto& [source, finder] : finders)
      std::ranges::copy(finder.Finish(), std::back_inserter(blocks));
    const Dims& dims = value.numbers.dims();
    return {"@copy",
            {{"X", inputs}},
            {{"Out", {name}}},
            {{"shape", std::vector<int64_t>(dims.begin(), dims.end())},
             {"blocks", Encode(blocks)},
             {std::string(kStandsFor), value.where}}};
  }

  // Returns a variable that holds the value. That is its source, if they are equal and
  // `may_rename`.
  std::string WriteOut(const std::string& name, bool may_rename) {
    const auto found = numbered_.find(name);
    if (found == numbered_.end() || found->second.written) return name;
    Numbered& value = found->second;
    const LoDTensor& source = numbered_.at(value.some_source).numbers;
    if (may_rename && source.raw_data() == value.numbers.raw_data() &&
        source.dims() == value.numbers.dims()) {
      return value.some_source;
    }
    fused_.push_back(CopyOperator(name, value));
    value.written = true;
    return name;
  }

  ProgramDesc& program_;
  const UseDef use_def_;
  const int64_t limit_;
  size_t index_ = 0;
  Names sources_ = {""};
  std::unordered_map<std::string, Numbered> numbered_;
  Ops fused_;
};

}  // namespace

void FuseCopies(ProgramDesc& program, const NameSet& kept, bool batched) {
  CopyFuser(program, batched ? kMaxCopiedElements : kSmallTensor).Run(kept);
}

}  // namespace lodflow
