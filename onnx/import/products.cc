// Matrix products, and Einsum as a chain of them.
#include "onnx/import/translation.h"

namespace lodflow::onnx::importing {
namespace {

Value TranslateGemm(N n) {
  const auto operand = [&](int input, const char* transposed) {
    const Value x = Widened(n[input]);
    return n.Flag(transposed) && x.rank() > 1 ? MoveAxis(x, -1, -2) : x;
  };
  const auto scaled = [](const Value& x, double factor) {
    return factor == 1 ? x
                       : Cast(Cast(x, IsFloat(x.dtype()) ? x.dtype() : DataType::kFloat64) * factor,
                              x.dtype());
  };
  const double beta = n.Float("beta", 1);
  const Value term = n[2] && beta != 0 ? scaled(Widened(n[2]), beta) : Value();
  const Value product =
      scaled(MatMul(operand(0, "transA"), operand(1, "transB")), n.Float("alpha", 1));
  return Cast(term ? product + term : product, n[0].dtype());
}

// A tensor with a letter for each axis. Those of an ellipsis get digits, counted from its end.
struct Labelled {
  bool Has(char label) const { return labels.find(label) != std::string::npos; }
  int AxisOf(char label) const { return static_cast<int>(labels.find(label)); }

  Value InOrder(const std::string& wanted) const {
    Integers order;
    for (const char label : wanted) order.push_back(AxisOf(label));
    return Transpose(value, order);
  }

  Labelled SummedTo(const std::string& needed) const {
    Integers axes;
    std::string kept;
    for (const char label : labels)
      needed.find(label) == std::string::npos ? axes.push_back(AxisOf(label))
                                              : kept.push_back(label);
    return {Reduce("reduce_sum", value, axes, false), kept};
  }

  // In the flattened square, the diagonal is every (n + 1)th element.
  Labelled Diagonals() const {
    for (int last = static_cast<int>(labels.size()) - 1; last > 0; --last) {
      const int first = AxisOf(labels[last]);
      if (first == last) continue;
      const Value square =
          Flatten(MoveAxis(MoveAxis(value, last, -1), first, -2), value.rank() - 2, 2);
      std::string rest = labels;
      rest.erase(last, 1).erase(first, 1) += labels[last];
      const Value diagonal = Slice(square, {-1}, Constant(Integers{0}),
                                   Constant(Integers{kToTheEnd}), SizeOf(value, first) + 1);
      return Labelled{diagonal, rest}.Diagonals();
    }
    return *this;
  }

  Value value;
  std::string labels;
};

Labelled Contract(Labelled a, Labelled b, const std::string& needed) {
  a = a.SummedTo(needed + b.labels);
  b = b.SummedTo(needed + a.labels);
  std::string batch, summed, rows, columns;
  for (const char label : a.labels)
    (!b.Has(label) ? rows : (needed.find(label) != std::string::npos ? batch : summed)) += label;
  std::ranges::copy_if(b.labels, std::back_inserter(columns),
                       [&](char label) { return !a.Has(label); });
  const auto matrices = [&](const Labelled& x, const std::string& first,
                            const std::string& second) {
    const int at = static_cast<int>(batch.size());
    return Flatten(Flatten(x.InOrder(batch + first + second), at, static_cast<int>(first.size())),
                   at + 1, static_cast<int>(second.size()));
  };
  const Value product = MatMul(matrices(a, rows, summed), matrices(b, summed, columns));
  Values shape = {Slice(Shape(product), 0, 0, std::ssize(batch))};
  for (const char label : rows) shape.push_back(SizeOf(a.value, a.AxisOf(label)));
  for (const char label : columns) shape.push_back(SizeOf(b.value, b.AxisOf(label)));
  return {Reshape(product, Concat(shape)), batch + rows + columns};
}

// `count` is the number of axes that an ellipsis stands for.
std::string WithoutEllipsis(std::string term, int64_t count) {
  const size_t dots = term.find("...");
  if (dots != std::string::npos) term.erase(dots, 3);
  LODFLOW_CHECK(std::ranges::all_of(term, [](unsigned char c) { return c < 128 && isalpha(c); }),
                "the term '{}' of its equation is not made of letters", term);
  for (int i = 0; dots != std::string::npos && i < count; ++i)
    term.insert(dots, 1, static_cast<char>('0' + i));
  return term;
}

Value TranslateEinsum(N n) {
  std::string equation = n.Get<std::string>("equation");
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string terms = equation.substr(0, arrow) + ",", all;
  LODFLOW_CHECK(std::ranges::count(terms, ',') == std::ssize(n.inputs()),
                "its equation '{}' does not have a term for each input", equation);
  std::vector<Labelled> operands;
  int64_t widest = 0;
  for (const Value& input : n.inputs()) {
    const std::string term = terms.substr(0, terms.find(','));
    terms.erase(0, term.size() + 1);
    const int64_t count = input.rank() - std::ssize(WithoutEllipsis(term, 0));
    const std::string labels = WithoutEllipsis(term, count);
    LODFLOW_CHECK(std::ssize(labels) == input.rank(), "the term '{}' does not fit the shape {}",
                  term, input.dims());
    widest = std::max(widest, count);
    all += labels;
    operands.push_back(Labelled{Widened(input), labels}.Diagonals());
  }
  // Without an arrow, the result has the letters that occur once, in alphabetical order.
  std::string once = all;
  std::erase_if(once,
                [&](char label) { return label <= '9' || std::ranges::count(all, label) > 1; });
  std::ranges::sort(once);
  const std::string result = WithoutEllipsis(
      arrow == std::string::npos ? "..." + once : equation.substr(arrow + 2), widest);

  Labelled product = operands[0];
  for (size_t i = 1; i < operands.size(); ++i) {
    std::string needed = result;
    for (size_t later = i + 1; later < operands.size(); ++later) needed += operands[later].labels;
    product = Contract(product, operands[i], needed);
  }
  product = product.SummedTo(result);
  LODFLOW_CHECK(std::ranges::is_permutation(product.labels, result),
                "the result of '{}' has a letter twice, or one that no input has", equation);
  return Cast(product.InOrder(result), n[0].dtype());
}

}  // namespace

Translations ProductTranslations() {
  return {
      {"Einsum", 64, "equation", TranslateEinsum},
      {"Gemm", 3, "alpha beta transA transB", TranslateGemm},
      {"MatMul", 2, "", [](N n) { return MatMul(n[0], n[1]); }},
  };
}

}  // namespace lodflow::onnx::importing
