#include <algorithm>
#include <map>

#include "compiler/analysis/properties.h"
#include "compiler/distributed/data_parallel.h"
#include "framework/analysis/blocks.h"

namespace lodflow {
namespace {

// Enough that the latency of an exchange is small beside its transfer.
constexpr int64_t kBucketBytes = int64_t{1} << 20;

NameSet SparseTables(const ProgramDesc& program) {
  NameSet tables;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    const std::optional<std::string> table = SparseInputOf(op);
    if (table && AttrOf<bool>(op, "is_sparse")) tables.insert(*table);
  });
  return tables;
}

class Buckets {
 public:
  Buckets(BlockDesc& block, Ops& ops) : block_(block), ops_(ops) {}

  void Add(const VarDesc& var) {
    Bucket& bucket = open_[var.dtype];
    bucket.gradients.push_back(GradientName(var.name));
    bucket.bytes += std::max<int64_t>(var.dims.Product(), 0) * SizeOf(var.dtype);
    if (bucket.bytes >= kBucketBytes) Start(bucket);
  }

  void Finish() {
    for (auto& [type, bucket] : open_) Start(bucket);
    std::ranges::move(finishes_, std::back_inserter(ops_));
  }

 private:
  struct Bucket {
    Names gradients;
    int64_t bytes = 0;
  };

  void Start(Bucket& bucket) {
    const Names gradients = std::exchange(bucket, {}).gradients;
    if (gradients.empty()) return;
    const Names flat = {block_.AddVar({Format("@BUCKET@{}", finishes_.size())}).name};
    ops_.push_back({"@start_sums", {{"X", gradients}}, {{"Bucket", flat}}});
    finishes_.push_back(
        {"@finish_sums", {{"Bucket", flat}, {"X", gradients}}, {{"Out", gradients}}});
  }

  BlockDesc& block_;
  Ops& ops_;
  std::map<DataType, Bucket> open_;
  Ops finishes_;
};

}  // namespace

// Backward ends with one operator for each gradient, which fills in its zeros. That moves up to
// where the last contribution is added.
void SumGradients(ProgramDesc& program, const Names& variables) {
  BlockDesc& block = program.blocks[0];
  const NameSet tables = SparseTables(program);
  std::vector<NameSet> writes;
  writes.reserve(block.ops.size());
  for (const OpDesc& op : block.ops) writes.push_back(AccessOf(program, op).writes);
  const auto last_writer = [&](const std::string& name, int64_t end) {
    while (--end >= 0 && !writes[end].contains(name)) continue;
    return end;
  };

  std::vector<std::vector<const VarDesc*>> ready(block.ops.size());
  std::vector<Ops> in_place(block.ops.size());
  for (size_t i = 0; i < block.ops.size(); ++i) in_place[i] = {block.ops[i]};
  int64_t end = 0;
  for (const std::string& name : variables) {
    const Names gradient = {GradientName(name)};
    const VarDesc& var = *block.FindVar(name);
    int64_t at = last_writer(gradient[0], std::ssize(writes));
    end = std::max(end, at);
    const int64_t earlier = last_writer(gradient[0], at);
    if (var.persistable && tables.contains(name)) {
      in_place[at].insert(in_place[at].begin(), {"@sum_table_gradient",
                                                 {{"Table", {name}}, {"Gradient", gradient}},
                                                 {{"Out", gradient}}});
      continue;
    }
    if (var.persistable && earlier >= 0) {
      std::ranges::move(std::exchange(in_place[at], {}), std::back_inserter(in_place[earlier]));
      at = earlier;
    }
    ready[at].push_back(&var);
  }

  Ops ops;
  Buckets buckets(block, ops);
  for (int64_t i = 0; i < std::ssize(in_place); ++i) {
    std::ranges::move(in_place[i], std::back_inserter(ops));
    for (const VarDesc* var : ready[i]) buckets.Add(*var);
    if (i == end) buckets.Finish();
  }
  block.ops = std::move(ops);
}

Names GatherFetches(ProgramDesc& program, Names fetches, const NameSet& shards) {
  BlockDesc& block = program.blocks[0];
  for (std::string& name : fetches) {
    if (!shards.contains(ForwardName(name).value_or(name))) continue;
    const std::string whole = block.AddVar({Format("@WHOLE@{}", block.ops.size())}).name;
    block.ops.push_back(
        {BuiltInType("all_gather"), {{"X", {std::exchange(name, whole)}}}, {{"Out", {whole}}}});
  }
  return fetches;
}

ProgramDesc BroadcastProgram(const std::vector<VarDesc>& variables) {
  ProgramDesc program;
  for (const VarDesc& var : variables) {
    program.blocks[0].AddVar(var);
    program.blocks[0].ops.push_back(
        {BuiltInType("broadcast"), {{"X", {var.name}}}, {{"Out", {var.name}}}});
  }
  return program;
}

}  // namespace lodflow
