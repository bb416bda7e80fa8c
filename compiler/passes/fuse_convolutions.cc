#include "compiler/passes/fuse_convolutions.h"

#include "compiler/analysis/formulas_of.h"
#include "compiler/analysis/properties.h"
#include "framework/analysis/use_def.h"
#include "framework/origin.h"
#include "operators/fusion/fusion.h"

namespace lodflow {
namespace {

bool IsConvolution(const OpDesc& op) { return op.type == "conv1d" || op.type == "conv2d"; }

// The code of an operator that is a function of `name` alone.
std::optional<Attribute> EpilogueCode(const OpDesc& op, const std::string& name) {
  if (op.Reads() != Names{name}) return std::nullopt;
  if (op.type == "@fused") return *op.FindAttr("code");
  const std::optional<Formulas> formulas = FormulasOf(op);
  if (!formulas) return std::nullopt;
  return Fusion{.operands = 1, .value = formulas->value}.Encoded();
}

bool IsPrivateFloat(const UseDef& use_def, int block, const std::string& name) {
  return use_def.Readers(name).size() == 1 && use_def.Writers(name).size() == 1 &&
         !FindVar(use_def.program(), block, name)->persistable && !use_def.IsMixed(block, name) &&
         use_def.ValueOf(block, name).Get<Tensor>().dtype() == DataType::kFloat32;
}

}  // namespace

void FuseConvolutions(ProgramDesc& program, const NameSet& kept) {
  const auto has_convolution = [](const BlockDesc& block) {
    return std::ranges::any_of(block.ops, IsConvolution);
  };
  if (std::ranges::none_of(program.blocks, has_convolution)) return;
  const UseDef use_def(program);
  for (int block = 0; block < std::ssize(program.blocks); ++block) {
    Ops fused;
    for (const OpDesc& op : program.blocks[block].ops) {
      std::optional<Attribute> code;
      if (!fused.empty() && IsConvolution(fused.back()) &&
          AttrOf<std::string>(fused.back(), "data_format") != "NHWC") {
        const std::string& result = fused.back().Output("Output")[0];
        if (!kept.contains(result) && IsPrivateFloat(use_def, block, result))
          code = EpilogueCode(op, result);
      }
      if (!code) {
        fused.push_back(op);
        continue;
      }
      OpDesc& convolution = fused.back();
      NameAfter(convolution, convolution, op);
      convolution.type = "@fused_" + convolution.type;
      convolution.SetAttr("code", std::move(*code));
      convolution.SetOutput("Output", op.Writes());
    }
    program.blocks[block].ops = std::move(fused);
  }
}

}  // namespace lodflow
