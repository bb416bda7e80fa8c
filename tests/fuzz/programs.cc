// Reads each input as a program, binary or text, and does to it all that inspect_program does.
#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/io/program_io.h"
#include "proto/program.pb.h"
#include "tests/fuzz/edits.h"
#include "tests/fuzz/samples.h"
#include "tests/fuzz/target.h"
#include "tools/inspect_program/explanation.h"
#include "tools/inspect_program/graph.h"
#include "tools/inspect_program/listing.h"

namespace lodflow::test {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// What is written can be read, and is then written the same. Text drops unknown fields.
void CheckRoundTrips(const ProgramDesc& program) {
  const std::string bytes = SerializeProgram(program);
  LODFLOW_CHECK(SerializeProgram(ParseProgram(bytes)) == bytes, "the binary form changes");
  const std::string text = ProgramText(program);
  LODFLOW_CHECK(ProgramText(ParseProgramText(text)) == text, "the text form changes");
}

void Inspect(ProgramDesc program, size_t choice) {
  const bool known = UnknownOperators(program).empty();
  const bool accepted = Attempt([&] {
                          known ? Verify(program) : LinkBlocks(program);
                          return true;
                        }).has_value();
  if (!accepted) return;
  // One of them at a time is four times as quick.
  if (choice % 4 == 0) Attempt([&] { return Listing(program); });
  if (choice % 4 == 1) Attempt([&] { return Graph(program); });
  if (choice % 4 == 2 && known) Attempt([&] { return Explanation(program, false); });
  if (choice % 4 == 3) CheckRoundTrips(program);
}

// Most changes to the bytes of a message leave no message. These change one field.
class FieldEditor {
 public:
  explicit FieldEditor(Dice& dice) : dice_(dice) {}

  void Edit(Message& root) {
    Collect(root);
    auto [message, field] = Pick(fields_, dice_);
    const auto& type = *message->GetDescriptor();
    if (dice_.OneIn(4))
      field = type.field(static_cast<int>(dice_.Between(0, type.field_count() - 1)));
    const auto& reflection = *message->GetReflection();
    const int size = field->is_repeated() ? reflection.FieldSize(*message, field) : 0;
    if (size == 0 && dice_.OneIn(6)) return reflection.ClearField(message, field);
    // The last item is replaced or dropped, and then swapped with any.
    const auto swap = [&, message = message, field = field] {
      const int last = field->is_repeated() ? reflection.FieldSize(*message, field) - 1 : 0;
      if (last > 0)
        reflection.SwapElements(message, field, last, static_cast<int>(dice_.Between(0, last)));
    };
    if (size > 0 && !dice_.OneIn(3)) {
      if (dice_.OneIn(2)) swap();
      reflection.RemoveLast(message, field);
      if (dice_.OneIn(4)) return;
    }
    Store(*message, field);
    if (dice_.OneIn(2)) swap();
  }

 private:
  void Collect(Message& message) {
    const auto& reflection = *message.GetReflection();
    std::vector<const FieldDescriptor*> present;
    reflection.ListFields(message, &present);
    for (const FieldDescriptor* field : present) {
      fields_.emplace_back(&message, field);
      const bool list = field->is_repeated();
      for (int i = 0; i < (list ? reflection.FieldSize(message, field) : 1); ++i) {
        if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
          words_.push_back(list ? reflection.GetRepeatedString(message, field, i)
                                : reflection.GetString(message, field));
        } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
          Collect(list ? *reflection.MutableRepeatedMessage(&message, field, i)
                       : *reflection.MutableMessage(&message, field));
        }
      }
    }
  }

  std::string AnyWord() {
    if (dice_.OneIn(8))
      return dice_.Among(
          {"", "@EMPTY@", "feed", "fetch", "sub_block", "col", "op_role", "\"\\\n\xff"});
    return Pick(words_, dice_) +
           (dice_.OneIn(8) ? dice_.Among({"@GRAD", "_grad", "@BLOCK@1"}) : "");
  }

  void Store(Message& message, const FieldDescriptor* field) {
    const auto& reflection = *message.GetReflection();
#define LODFLOW_STORE(Type, value)                                     \
  (field->is_repeated() ? reflection.Add##Type(&message, field, value) \
                        : reflection.Set##Type(&message, field, value))
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_BOOL:
        return LODFLOW_STORE(Bool, dice_.OneIn(2));
      case FieldDescriptor::CPPTYPE_INT32:
        return LODFLOW_STORE(Int32, static_cast<int32_t>(AnyInteger(dice_)));
      case FieldDescriptor::CPPTYPE_INT64:
        return LODFLOW_STORE(Int64, AnyInteger(dice_));
      case FieldDescriptor::CPPTYPE_FLOAT:
        return LODFLOW_STORE(Float, static_cast<float>(AnyReal(dice_)));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return LODFLOW_STORE(Double, AnyReal(dice_));
      case FieldDescriptor::CPPTYPE_STRING:
        return LODFLOW_STORE(String, AnyWord());
      case FieldDescriptor::CPPTYPE_ENUM: {
        const auto& values = *field->enum_type();
        return LODFLOW_STORE(
            Enum, values.value(static_cast<int>(dice_.Between(0, values.value_count() - 1))));
      }
      default:
        Fill(field->is_repeated() ? *reflection.AddMessage(&message, field)
                                  : *reflection.MutableMessage(&message, field));
    }
#undef LODFLOW_STORE
  }

  // A new message gets a value for some of its first fields.
  void Fill(Message& message) {
    const auto& type = *message.GetDescriptor();
    for (int i = 0; i < std::min(type.field_count(), 4); ++i) {
      if (i == 0 || dice_.OneIn(2)) Store(message, type.field(i));
    }
  }

  Dice& dice_;
  std::vector<std::pair<Message*, const FieldDescriptor*>> fields_;
  Names words_ = {"x"};
};

}  // namespace

void Fuzz(std::string_view input) {
  std::optional<ProgramDesc> program = Attempt([&] { return ParseProgram(input); });
  if (!program) program = Attempt([&] { return ParseProgramText(input); });
  if (!program) return;
  const size_t choice = std::hash<std::string_view>()(input);
  if (choice / 4 % 4 == 0) CheckRoundTrips(*program);
  Inspect(*std::move(program), choice);
}

std::vector<std::string> Seeds() {
  std::vector<std::string> seeds = {ReadFile("examples/word_language/model.pbtxt"),
                                    ReadFile("examples/plugin/model.pbtxt")};
  for (const Trial& trial : CaseTrials())
    seeds.push_back(seeds.size() % 8 == 0 ? ProgramText(trial.program)
                                          : SerializeProgram(trial.program));
  for (const Path& folder : Fixtures()) seeds.push_back(ReadFile(folder / "__model__"));
  return seeds;
}

}  // namespace lodflow::test

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  using namespace lodflow::test;
  Dice dice(seed);
  lodflow::proto::ProgramDesc message;
  if (!dice.OneIn(4) && message.ParseFromArray(data, static_cast<int>(size)) &&
      message.blocks_size() > 0) {
    FieldEditor(dice).Edit(message);
    if (const size_t written = Deliver(message.SerializeAsString(), {data, max_size}))
      return written;
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
