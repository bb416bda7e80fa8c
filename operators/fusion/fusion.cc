#include "operators/fusion/fusion.h"

#include "platform/codegen/expression_code.h"

namespace lodflow {
namespace {

// `part` has the rank of `whole`, which lies in the shape of Out as `placed`. This is how `part`
// lies there. Placing only adds and removes axes of size 1.
Dims PlaceLike(const Dims& part, const Dims& whole, Dims placed) {
  int axis = 0;
  for (int i = 0; i < placed.rank(); ++i) {
    if (placed[i] == 1) continue;
    while (whole[axis] == 1) ++axis;
    placed[i] = part[axis++];
  }
  return placed;
}

}  // namespace

std::vector<int64_t> Fusion::Encoded() const {
  std::vector<int64_t> words = {operands};
  Encode(value, words);
  Encode(gradients, words);
  for (const auto& [x, y, axis] : members) words.insert(words.end(), {x, y, axis});
  return words;
}

Fusion Fusion::Decode(std::span<const int64_t> words) {
  if (words.empty()) return {};
  Fusion fusion = {static_cast<int>(words[0])};
  words = words.subspan(1);
  fusion.value = DecodeExpression(words);
  fusion.gradients = DecodeExpression(words);
  for (; words.size() >= 3; words = words.subspan(3)) {
    fusion.members.push_back(
        {static_cast<int>(words[0]), static_cast<int>(words[1]), static_cast<int>(words[2])});
  }
  return fusion;
}

void Fusion::AddShapes(PooledVector<Dims>& shapes) const {
  shapes.reserve(operands + members.size());
  for (const auto& [x, y, axis] : members) {
    shapes.push_back(y < 0 ? shapes[x] : Align(shapes[x], shapes[y], axis).out);
  }
}

PooledVector<Broadcast> Fusion::Broadcasts(PooledVector<Dims> shapes) const {
  PooledVector<Broadcast> broadcasts(operands);
  if (std::ranges::count(shapes, shapes[0]) == operands) return broadcasts;
  AddShapes(shapes);
  PooledVector<Dims> placed(shapes.size(), shapes.back());
  for (int n = static_cast<int>(shapes.size()) - 1; n >= operands; --n) {
    const auto& [x, y, axis] = members[n - operands];
    const Alignment aligned = Align(shapes[x], shapes[y < 0 ? x : y], axis);
    placed[x] = PlaceLike(aligned.x, aligned.out, placed[n]);
    if (y >= 0) placed[y] = PlaceLike(aligned.y, aligned.out, placed[n]);
  }
  for (int k = 0; k < operands; ++k) broadcasts[k] = {placed[k], shapes.back()};
  return broadcasts;
}

Expression Fusion::GradientsOf(const std::vector<int>& wanted) const {
  std::vector<Symbol> values;
  for (const auto& [opcode, from, constant, target] : gradients.instructions()) {
    if (opcode == Opcode::kInput) {
      values.push_back(Symbol::Input(from[0]));
    } else if (opcode == Opcode::kConstant) {
      values.emplace_back(constant);
    } else {
      std::vector<Symbol> arguments;
      for (const int n : std::span(from).first(Expression::Arity(opcode)))
        arguments.push_back(values[n]);
      values.emplace_back(opcode, std::move(arguments));
    }
  }
  std::vector<Symbol> some;
  some.reserve(wanted.size());
  for (const int k : wanted) some.push_back(values[gradients.results().at(k)]);
  return Expression(some);
}

}  // namespace lodflow
