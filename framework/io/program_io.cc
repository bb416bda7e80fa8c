#include "framework/io/program_io.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/stubs/common.h>
#include <google/protobuf/text_format.h>

#include <limits>

#include "framework/io/file_kinds.h"
#include "framework/io/folder_update.h"
#include "framework/io/program_proto.h"
#include "platform/support/home.h"

#include "proto/program.pb.h"

namespace lodflow {
namespace {

using google::protobuf::TextFormat;

struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view message) override {
#else
  void AddError(int line, int column, const std::string& message) override {
#endif
    if (!text.empty()) return;
    text = Format("line {}, column {}: {}", line + 1, column + 1, message);
    if (message.find("non ascii") != std::string::npos) {
      text += " Only strings and comments may hold a no-break space, a curly quote or an accent.";
    }
  }
  std::string text;
};

bool IsText(const Path& path) { return HasExtension(path, ".pbtxt"); }

}  // namespace

ProgramDesc ParseProgram(std::string_view bytes) {
  const auto message = std::make_shared<proto::ProgramDesc>();
  LODFLOW_CHECK(
      bytes.size() <= std::numeric_limits<int>::max() &&
          message->ParseFromArray(bytes.data(), static_cast<int>(bytes.size())),
      "it is not a binary program, or it is cut short (a text program must end in .pbtxt)");
  return FromProto(message);
}

ProgramDesc ParseProgramText(std::string_view text) {
  LODFLOW_CHECK(text.find('\0') == std::string_view::npos,
                "it is not UTF-8 text (a binary program must not end in .pbtxt)");
  const auto message = std::make_shared<proto::ProgramDesc>();
  FirstError error;
  TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  // Protobuf ends a comment only at a line feed, so it would lose all that follows a lone return.
  std::string lines(WithoutByteOrderMark(text));
  for (size_t i = 0; i < lines.size(); ++i) {
    if (lines[i] == '\r' && lines[i + 1] != '\n') lines[i] = '\n';
  }
  LODFLOW_CHECK(parser.ParseFromString(lines, message.get()), "{}", error.text);
  return FromProto(message);
}

std::string SerializeProgram(const ProgramDesc& program) {
  proto::ProgramDesc message;
  ToProto(program, message);
  return message.SerializeAsString();
}

std::string ProgramText(const ProgramDesc& program) {
  proto::ProgramDesc message;
  ToProto(program, message);
  TextFormat::Printer printer;
  printer.SetHideUnknownFields(true);  // The text form cannot read them back.
  std::string text;
  LODFLOW_CHECK(printer.PrintToString(message, &text), "cannot print the program");
  return text;
}

ProgramDesc ReadProgram(const Path& path) {
  const Path file = ExpandHome(path);
  ByteSource source(OpenCurrent(FolderOf(file), file.filename()), file);
  ProgramDesc program = Within(file.string(), [&] {
    CheckKind(source.head(), FileKind::kProgram);
    const std::string contents = source.TakeRest();
    return IsText(file) ? ParseProgramText(contents) : ParseProgram(contents);
  });
  program.file = file.string();
  return program;
}

void WriteProgram(const ProgramDesc& program, const Path& path) {
  const Path file = ExpandHome(path);
  CheckExtension(file, "a program", {".pb", ".pbtxt", ".pdmodel"});
  CheckHoldsNoWeights(file);
  WriteFile(file, IsText(file) ? ProgramText(program) : SerializeProgram(program));
}

}  // namespace lodflow
