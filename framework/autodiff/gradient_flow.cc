#include "framework/autodiff/gradient_flow.h"

#include <algorithm>

#include "framework/analysis/blocks.h"
#include "framework/analysis/inference.h"
#include "framework/registry.h"

namespace lodflow {
namespace {

using Edges = std::multimap<std::string, std::string>;

NameSet Reachable(Names pending, const Edges& edges) {
  NameSet reached;
  while (!pending.empty()) {
    const std::string name = std::move(pending.back());
    pending.pop_back();
    if (!reached.insert(name).second) continue;
    for (auto [edge, end] = edges.equal_range(name); edge != end; ++edge) {
      pending.push_back(edge->second);
    }
  }
  return reached;
}

}  // namespace

GradientFlow::GradientFlow(const ProgramDesc& program, const BackwardRequest& request)
    : initial_(request.feeds.begin(), request.feeds.end()) {
  ShapeInference inference(program);
  inference.InferBlock(0);
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    for (const VarDesc& var : program.blocks[block].vars()) {
      owners_[var.name] = block;
      if (var.persistable) initial_.insert(var.name);
      if (var.stop_gradient && !HasInitialValue(var.name) && var.name != request.loss) {
        stops_.insert(var.name);
      }
      const Variable& value = inference.Overall(block, var.name);
      const Tensor* tensor = value.Holds<Tensor>() ? &value.Get<Tensor>() : nullptr;
      if (value.Holds<TensorArray>()) {
        arrays_.insert(var.name);
        tensor = &value.Get<TensorArray>().prototype;
      }
      if (tensor != nullptr && IsFloat(tensor->dtype())) floats_.insert(var.name);
    }
  }
  CheckDifferentiable(request.loss);
  for (const std::string& name : request.wanted) CheckDifferentiable(name);

  Edges downstream;
  Edges upstream;
  ForEachOp(program, 0, [&](int /*block*/, const OpDesc& op) {
    if (OperatorInfo(op.type).gradient == NoGradient) return;
    for (const std::string& output : op.Writes()) {
      for (const std::string& input : op.Reads()) {
        if (!floats_.contains(input) || !floats_.contains(output) || Stops(output)) continue;
        downstream.emplace(input, output);
        upstream.emplace(output, input);
      }
    }
  });
  Names sources = request.wanted;
  sources.insert(sources.end(), request.parameters.begin(), request.parameters.end());
  std::ranges::set_intersection(Reachable(sources, downstream), Reachable({request.loss}, upstream),
                                std::inserter(active_, active_.end()));
}

int GradientFlow::OwnerOf(const std::string& name) const {
  const auto found = owners_.find(name);
  return found != owners_.end() ? found->second : -1;
}

void GradientFlow::CheckDifferentiable(const std::string& name) const {
  LODFLOW_CHECK(OwnerOf(name) == 0, "cannot differentiate: block 0 has no variable '{}'", name);
  LODFLOW_CHECK(floats_.contains(name) && !IsArray(name),
                "cannot differentiate: '{}' is not a floating-point tensor", name);
}

}  // namespace lodflow
