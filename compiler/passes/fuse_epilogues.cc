#include "compiler/passes/fuse_epilogues.h"

#include <optional>

#include "compiler/analysis/properties.h"
#include "framework/analysis/use_def.h"
#include "framework/origin.h"

namespace lodflow {
namespace {

class EpilogueFuser {
 public:
  EpilogueFuser(ProgramDesc& program, const NameSet& kept)
      : program_(program), kept_(kept), use_def_(program) {}

  void Fuse(int block) {
    Ops fused;
    for (const OpDesc& op : program_.blocks[block].ops) {
      if (op.SubBlock()) Fuse(*op.SubBlock());
      if (fused.empty() || !OnlyFeeds(block, fused.back(), op) ||
          !Absorb(block, fused.back(), op)) {
        fused.push_back(op);
      }
    }
    program_.blocks[block].ops = std::move(fused);
  }

 private:
  // Whether the result of `first` is the X of `second`, and of no use to anything else.
  bool OnlyFeeds(int block, const OpDesc& first, const OpDesc& second) {
    const Names& out = first.Output("Out");
    if (out.size() != 1 || out != second.Input("X") || out[0] == kEmptyName) return false;
    const VarDesc& var = *FindVar(program_, block, out[0]);
    return use_def_.Readers(var.name).size() == 1 && use_def_.Writers(var.name).size() == 1 &&
           !kept_.contains(var.name) && !var.persistable && !var.stop_gradient;
  }

  bool Absorb(int block, OpDesc& first, const OpDesc& second) {
    const bool activates =
        second.type == "sigmoid" || second.type == "tanh" || second.type == "relu";
    if (activates && first.type == BuiltInType("fc") &&
        AttrOf<std::string>(first, "activation_type").empty()) {
      NameAfter(first, first, second);
      first.SetAttr("activation_type", second.type);
    } else if (const std::optional<int> axes = RowAxes(block, first);
               axes && AddsBias(block, second, DimsOf(block, first.Input("Y"))[1], *axes)) {
      NameAfter(first, first, second);
      first.type = BuiltInType("fc");
      first.inputs = {
          {"Input", first.Input("X")}, {"W", first.Input("Y")}, {"Bias", second.Input("Y")}};
      first.SetAttr("in_num_col_dims", *axes);
      first.SetAttr("activation_type", "");
    } else {
      return false;
    }
    first.SetOutput("Out", second.Output("Out"));
    return true;
  }

  // For a plain GEMM: how many leading axes of X make its rows.
  std::optional<int> RowAxes(int block, const OpDesc& op) {
    if (op.type != "mul" && op.type != "matmul_v2") return std::nullopt;
    if (DimsOf(block, op.Input("Y")).rank() != 2) return std::nullopt;
    if (op.type == "mul") return AttrOf<int>(op, "x_num_col_dims");
    const int axes = DimsOf(block, op.Input("X")).rank() - 1;
    if (axes < 1 || AttrOf<bool>(op, "trans_x") || AttrOf<bool>(op, "trans_y")) return std::nullopt;
    return axes;
  }

  bool AddsBias(int block, const OpDesc& op, int64_t width, int axes) {
    if (op.type != "elementwise_add" || width == kUnknown) return false;
    const Dims bias = DimsOf(block, op.Input("Y"));
    const int axis = AttrOf<int>(op, "axis");
    return (bias == Dims{width} && (axis == -1 || axis == axes)) ||
           (bias == Dims{1, width} && axes == 1);
  }

  Dims DimsOf(int block, const Names& argument) {
    const Variable& value = use_def_.ValueOf(block, argument[0]);
    return value.Holds<Tensor>() ? value.Get<Tensor>().dims() : Dims();
  }

  ProgramDesc& program_;
  const NameSet& kept_;
  // It stays true while blocks are fused, since that changes no variable which is still in use.
  const UseDef use_def_;
};

}  // namespace

void FuseEpilogues(ProgramDesc& program, const NameSet& kept) {
  EpilogueFuser(program, kept).Fuse(0);
}

}  // namespace lodflow
