#include "framework/io/program_io.h"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <limits>

#include "framework/io/program_proto.h"

#include "framework/io/folder_update.h"
#include "proto/program.pb.h"

namespace lodflow {
namespace {

using google::protobuf::TextFormat;

struct FirstError : google::protobuf::io::ErrorCollector {
  void AddError(int line, int column, const std::string& message) override {
    if (!text.empty()) return;
    text = Format("line {}, column {}: {}", line + 1, column + 1, message);
    if (message.find("non ascii") != std::string::npos) {
      text += " Only strings and comments may hold a no-break space, a curly quote or an accent.";
    }
  }
  std::string text;
};

bool IsText(const Path& path) { return HasExtension(path, ".pbtxt"); }

bool IsPaddleJson(std::string_view contents) {
  constexpr size_t kHead = 256;
  const std::string_view head = WithoutByteOrderMark(contents).substr(0, kHead);
  return head.starts_with('{') && head.find("\"base_code\"") != std::string_view::npos;
}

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
  printer.PrintToString(message, &text);
  return text;
}

ProgramDesc ReadProgram(const Path& path) {
  const std::string contents = ReadFile(CurrentFile(path.parent_path(), path.filename()));
  ProgramDesc program = Within(path.string(), [&] {
    LODFLOW_CHECK(!IsPaddleJson(contents),
                  "it is a program in the JSON form of Paddle 3 (PIR); lodflow reads the protobuf "
                  "form of earlier versions");
    return IsText(path) ? ParseProgramText(contents) : ParseProgram(contents);
  });
  program.file = path.string();
  return program;
}

void WriteProgram(const ProgramDesc& program, const Path& path) {
  FileSet files;
  files.Add(path, IsText(path) ? ProgramText(program) : SerializeProgram(program));
  files.Commit();
}

}  // namespace lodflow
