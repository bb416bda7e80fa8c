#include "onnx/import/branch.h"

#include "onnx/import/loop.h"

namespace lodflow::onnx::importing {

Branch::Branch(Value condition, std::function<Values()> body)
    : condition_(std::move(condition)), body_(std::move(body)) {
  try {
    block_ = Emitter::Current().Block([&] { results_ = body_(); });
  } catch (const Error& error) {
    error_ = error.what();
  }
}

bool Branch::DiffersInRankFrom(const Branch& other) const {
  return error_.empty() && other.error_.empty() &&
         !std::ranges::equal(results_, other.results_, {}, &Value::rank, &Value::rank);
}

int64_t Branch::TotalRank() const {
  int64_t total = 0;
  for (const Value& result : results_) total += result.rank();
  return total;
}

Values Branch::Alone(const std::string& error_of_other) const {
  const std::string message = "the branch that it takes cannot run: " + error_of_other;
  Values values = body_();
  for (Value& value : values) value = Checked(value, condition_, message);
  return values;
}

void Branch::RunInto(const Values& variables) const {
  Emitter& emitter = Emitter::Current();
  emitter.InBlock(block_, [&] {
    for (size_t i = 0; i < variables.size(); ++i) {
      const bool only_here_scalar = results_[i].rank() == 0 && variables[i].rank() > 0;
      emitter.Append(only_here_scalar ? "to_scalar" : "assign", {{"X", results_[i]}},
                     {{"Out", variables[i]}});
    }
  });
  emitter.Append("conditional_block", {{"Cond", condition_}}, {},
                 {{"sub_block", block_}, {"is_scalar_condition", true}});
}

Values Branch::Either(const Branch& yes, const Branch& no) {
  LODFLOW_CHECK(yes.error_.empty() || no.error_.empty(), "{}", yes.error_);
  if (!yes.error_.empty()) return no.Alone(yes.error_);
  if (!no.error_.empty()) return yes.Alone(no.error_);
  LODFLOW_CHECK(yes.results_.size() == no.results_.size(), "its branches have {} and {} outputs",
                yes.results_.size(), no.results_.size());
  Values variables;
  for (size_t i = 0; i < yes.results_.size(); ++i) {
    const Value &a = yes.results_[i], &b = no.results_[i];
    LODFLOW_CHECK(a.dtype() == b.dtype(), "its branches give {} and {}", a.dtype(), b.dtype());
    const Dims dims = a.rank() == b.rank() ? EitherShape(a.dims(), b.dims()) : Dims{kUnknown};
    variables.push_back(Emitter::Current().NewVariable(a.dtype(), dims));
  }
  yes.RunInto(variables);
  no.RunInto(variables);
  return variables;
}

}  // namespace lodflow::onnx::importing
