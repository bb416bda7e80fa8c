#include "framework/analysis/use_def.h"

#include <algorithm>
#include <tuple>

namespace lodflow {
namespace {

template <class Map>
const typename Map::mapped_type& EntryOrNone(const Map& map, const std::string& name) {
  static const typename Map::mapped_type none;
  const auto found = map.find(name);
  return found != map.end() ? found->second : none;
}

// These compare all that the analysis depends on.
bool SameOperator(const OpDesc& a, const OpDesc& b) {
  return std::tie(a.type, a.inputs, a.outputs, a.attrs) ==
         std::tie(b.type, b.inputs, b.outputs, b.attrs);
}
bool SameDeclaration(const VarDesc& a, const VarDesc& b) {
  return std::tie(a.name, a.kind, a.dtype, a.dims, a.lod_level) ==
         std::tie(b.name, b.kind, b.dtype, b.dims, b.lod_level);
}
bool SameBlock(const BlockDesc& a, const BlockDesc& b) {
  return a.parent == b.parent && a.forward == b.forward &&
         std::ranges::equal(a.ops, b.ops, SameOperator) &&
         std::ranges::equal(a.vars(), b.vars(), SameDeclaration);
}

}  // namespace

UseDef::UseDef(const ProgramDesc& program, int root)
    : program_(program), blocks_(program.blocks.size()) {
  Index(root);
}

void UseDef::Index(int block) {
  Block& indexed = blocks_[block];
  for (const OpDesc& op : program_.blocks[block].ops) {
    const OpPosition at = {block, indexed.accesses.size()};
    const Access& access = indexed.accesses.emplace_back(AccessOf(program_, op));
    for (const std::string& name : access.writes) indexed.writers[name].push_back(at.index);
    for (const std::string& name : op.Writes()) writers_[name].push_back(at);
    for (const std::string& name : op.Reads()) {
      readers_[name].push_back(at);
      if (const auto forward = ForwardName(name)) gradients_read_.insert(*forward);
    }
    if (const std::optional<int> sub = op.SubBlock()) {
      blocks_[*sub].runner = at;
      Index(*sub);
    }
  }
}

const std::vector<OpPosition>& UseDef::Writers(const std::string& name) const {
  return EntryOrNone(writers_, name);
}

const std::vector<OpPosition>& UseDef::Readers(const std::string& name) const {
  return EntryOrNone(readers_, name);
}

std::vector<size_t> UseDef::ReadersIn(int block, const std::string& name) const {
  std::vector<size_t> readers;
  for (size_t i = 0; i < blocks_[block].accesses.size(); ++i) {
    if (AccessAt({block, i}).reads.contains(name)) readers.push_back(i);
  }
  return readers;
}

std::optional<size_t> UseDef::ReachingDefinition(const std::string& name, OpPosition at) const {
  const std::vector<size_t>& writers = EntryOrNone(blocks_[at.block].writers, name);
  const auto next = std::ranges::lower_bound(writers, at.index);
  return next != writers.begin() ? std::optional(*std::prev(next)) : std::nullopt;
}

bool UseDef::IsUnchanged(const std::string& name, int block, size_t begin, size_t end) const {
  const std::optional<size_t> last = ReachingDefinition(name, {block, end});
  return !last || *last < begin;
}

const Variable& UseDef::ValueOf(int block, const std::string& name) const {
  return Shapes().Overall(block, name);
}

bool UseDef::IsMixed(int block, const std::string& name) const {
  return Shapes().IsMixed(block, name);
}

ShapeInference& UseDef::Shapes() const {
  if (shapes_ == nullptr) {
    auto inference = std::make_unique<ShapeInference>(program_);
    inference->InferBlock(0);
    shapes_ = std::move(inference);
  }
  return *shapes_;
}

std::shared_ptr<const UseDef> UseDefCache::For(const ProgramDesc& program) {
  struct AnalysedCopy {
    explicit AnalysedCopy(ProgramDesc copy) : program(std::move(copy)), use_def(program) {}
    ProgramDesc program;
    UseDef use_def;
  };
  if (!latest_ || !std::ranges::equal(program.blocks, latest_->program().blocks, SameBlock)) {
    const auto copy = std::make_shared<const AnalysedCopy>(program);
    latest_ = {copy, &copy->use_def};
  }
  return latest_;
}

}  // namespace lodflow
