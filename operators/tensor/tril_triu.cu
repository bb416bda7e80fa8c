#include "framework/registry.h"
#include "platform/for_each.h"

namespace lodflow {
namespace {

struct Triangle : Operator {
  using Operator::Operator;
  InputSlot x = Input("X", "Matrices on the last two axes.");
  OutputSlot out = Output("Out", "X with zeros outside the triangle, and with its LoD.");
  int diagonal = Attr("diagonal", 0, "How far above the main diagonal the triangle's edge is.");
  bool lower = Attr("lower", true, "Whether to keep what is below that edge, or what is above.");

  Independence Independent(Context& ctx) const override {
    return RowWise({x}).If(ctx.DimsOf(x).rank() > 2);
  }

  void InferShape(Context& ctx) const override {
    LODFLOW_CHECK(ctx.DimsOf(x).rank() >= 2, "{} has the shape {}, but needs two axes", ctx.Name(x),
                  ctx.DimsOf(x));
    ctx.ShareShape(x, out);
  }

  template <class T>
  void Compute(Context& ctx) const {
    const Dims& dims = ctx.DimsOf(x);
    const int64_t rows = dims[dims.rank() - 2];
    const int64_t columns = dims.back();
    const int64_t edge = diagonal;
    const bool below = lower;
    const T* in = ctx.Read<T>(x);
    T* result = ctx.Write<T>(out);
    ForEachStrip(
        ctx.device(), dims.Product(0, dims.rank() - 1), columns, 1,
        LODFLOW_LAMBDA(int64_t line, int64_t first, int width) {
          const int64_t on_edge = line % rows + edge;
          for (int64_t j = first; j < first + width; ++j) {
            const bool kept = below ? j <= on_edge : j >= on_edge;
            result[line * columns + j] = kept ? in[line * columns + j] : T();
          }
        });
  }
};

void TriangleGradient(GradientMaker& g) {
  g.Add(
      {"tril_triu", {{"X", g.OutputGradient("Out")}}, {{"Out", g.InputGradient("X")}}, g.attrs()});
}

LODFLOW_OPERATOR(tril_triu, Triangle, TriangleGradient, "The lower or upper triangle of matrices.");
LODFLOW_KERNELS(tril_triu, Triangle, LODFLOW_ALL_TYPES);

}  // namespace
}  // namespace lodflow
