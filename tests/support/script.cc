#include "tests/support/script.h"

#include <cctype>
#include <deque>

#include "framework/registry.h"

namespace lodflow::test {
namespace {

std::deque<std::string> Tokens(std::string_view script) {
  constexpr std::string_view kMarks = "=()[]{};\n";
  std::deque<std::string> tokens;
  bool in_word = false;
  for (const char c : script) {
    const bool mark = kMarks.find(c) != std::string_view::npos;
    const bool letter = !mark && c != ' ' && c != ',';
    if (mark || (letter && !in_word)) tokens.emplace_back();
    if (mark || letter) tokens.back() += c == '\n' ? ';' : c;
    in_word = letter;
  }
  tokens.insert(tokens.end(), {";", "}"});
  return tokens;
}

class Parser {
 public:
  Parser(std::string_view script, const Batch& feeds, DataType real)
      : tokens_(Tokens(script)), feeds_(feeds), real_(real) {
    for (const auto& [name, tensor] : feeds) {
      program_.blocks[0].AddVar({name, VarDesc::Kind::kTensor, tensor.dtype(),
                                 tensor.dims().With(0, kUnknown), tensor.NumLevels()});
    }
  }

  ProgramDesc Parse() {
    Block(0);
    return program_;
  }

 private:
  struct Value {
    std::string key;
    Names words;
    bool list;
  };

  std::string Take() {
    LODFLOW_CHECK(!tokens_.empty(), "the script ends too early");
    std::string token = std::move(tokens_.front());
    tokens_.pop_front();
    return token;
  }

  bool Skip(std::string_view token) {
    if (tokens_.at(0) != token) return false;
    Take();
    return true;
  }

  void Block(int block) {
    while (!Skip("}")) {
      if (Skip("param")) {
        VarDesc& var = Declared(0, Take());
        var.persistable = true;
        if (feeds_.contains(var.name)) var.dims = feeds_.at(var.name).dims();
      } else if (Skip("stop")) {
        Declared(block, Take()).stop_gradient = true;
      } else if (Skip("var")) {
        Declared(block, Take());
      } else if (!Skip(";")) {
        Statement(block);
      }
    }
  }

  VarDesc& Declared(int block, const std::string& name) {
    VarDesc* var = program_.blocks[block].FindVar(name);
    return var != nullptr ? *var : program_.blocks[block].AddVar({name});
  }

  Value Next() {
    Value value;
    // In "Slot=name = type(", only the first sign makes a key.
    if (tokens_.at(1) == "=" && tokens_.at(3) != "(") {
      value.key = Take();
      Take();
    }
    value.list = Skip("[");
    while (value.list ? !Skip("]") : value.words.empty()) value.words.push_back(Take());
    std::ranges::replace(value.words, std::string("_"), std::string(kEmptyName));
    return value;
  }

  Attribute AttributeOf(const Value& value) const {
    if (value.words == Names{"REAL"}) return real_;
    if (value.words == Names{"true"} || value.words == Names{"false"})
      return value.words[0] == "true";
    if (!value.words.empty() && value.words[0][0] == '\'') return value.words[0].substr(1);
    if (!value.words.empty() && std::isalpha(value.words[0][0]) != 0) {
      return value.list ? Attribute(value.words) : Attribute(value.words[0]);
    }
    std::vector<double> numbers;
    for (const std::string& word : value.words) numbers.push_back(std::stod(word));
    return value.list ? Attribute(numbers) : Attribute(numbers[0]);
  }

  static void AddSlots(const std::vector<Value>& values, const Schema& schema, bool outputs,
                       std::vector<Slot>& slots) {
    auto next = schema.slots.begin();
    for (const Value& value : values) {
      while (value.key.empty() && (next->is_output != outputs || next->Is(kSummary))) ++next;
      slots.push_back({value.key.empty() ? (next++)->name : value.key, value.words});
    }
  }

  void Statement(int block) {
    std::vector<Value> outputs;
    std::vector<Value> inputs;
    while (tokens_.at(1) != "(") {
      if (!Skip("=")) outputs.push_back(Next());
    }
    OpDesc op = {Take()};
    for (Take(); !Skip(")");) {
      Value value = Next();
      if (!value.key.empty() && std::islower(value.key[0]) != 0) {
        op.SetAttr(value.key, AttributeOf(value));
      } else {
        inputs.push_back(std::move(value));
      }
    }
    const Schema schema = FindOperator(op.type) ? OperatorInfo(op.type).schema() : Schema();
    AddSlots(inputs, schema, false, op.inputs);
    AddSlots(outputs, schema, true, op.outputs);
    if (Skip("{")) {
      const int sub = static_cast<int>(program_.blocks.size());
      program_.blocks.emplace_back();
      op.SetAttr("sub_block", Attribute::Block(sub));
      Block(sub);
    }
    program_.blocks[block].ops.push_back(std::move(op));
  }

  std::deque<std::string> tokens_;
  const Batch& feeds_;
  DataType real_;
  ProgramDesc program_;
};

}  // namespace

ProgramDesc Script(std::string_view script, const Batch& feeds, DataType real) {
  return Parser(script, feeds, real).Parse();
}

std::string Rnn(std::string_view step) {
  return Format(R"(
      t = fill_constant(shape=[1], dtype=3, force_cpu=true)
      zero = fill_constant(shape=[1], dtype=3, force_cpu=true)
      table = lod_rank_table(x)
      n = max_sequence_len(table)
      more = less_than(t, n, force_cpu=true)
      xs = lod_tensor_to_array(x, table)
      ranked = reorder_lod_tensor_by_rank(h0, table)
      mem = write_to_array(X=ranked, I=zero)
      steps = while(more) {{
        xt = read_from_array(X=xs, I=t)
        m = read_from_array(X=mem, I=t)
        h = shrink_rnn_memory(m, table, t)
        {}
        ys = write_to_array(X=out, I=t)
        t = increment(t)
        mem = write_to_array(X=next, I=t)
        more = less_than(t, n, force_cpu=true)
      }}
      y = array_to_lod_tensor(ys, table)
  )",
                step);
}

}  // namespace lodflow::test
