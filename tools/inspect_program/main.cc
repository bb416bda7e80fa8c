#include <gflags/gflags.h>

#include <iostream>

#include "framework/analysis/blocks.h"
#include "framework/analysis/verify.h"
#include "framework/io/file_kinds.h"
#include "framework/io/model_files.h"
#include "framework/io/model_io.h"
#include "framework/io/program_io.h"
#include "framework/io/writing.h"
#include "framework/registry.h"
#include "onnx/import/import.h"
#include "onnx/reader.h"
#include "platform/support/home.h"
#include "tools/common/command_line.h"
#include "tools/inspect_program/explanation.h"
#include "tools/inspect_program/graph.h"
#include "tools/inspect_program/listing.h"
#include "tools/inspect_program/operator_list.h"

DEFINE_string(program, "",
              "A binary program, a text program (.pbtxt), a .pdmodel, an ONNX file or a model's "
              "folder. It may "
              "also be given without the flag.");
DEFINE_string(output, "",
              "Write the program to this file: as text if the name ends in .pbtxt, else in binary. "
              "What was left to be inferred is filled in.");
DEFINE_bool(operators, false,
            "List the operators that lodflow has, with their slots and attributes. With --output, "
            "write the list as Markdown.");
DEFINE_string(operator, "", "Describe this one operator.");
DEFINE_bool(graph, false,
            "Draw the program in Graphviz's DOT language, to --output if that is given.");
DEFINE_bool(explain, false,
            "Say how each loop will run, and which operator keeps it from a faster path.");
DEFINE_bool(passes, false, "As --explain, and show what each pass of the compiler changes.");
DEFINE_string(loss, "",
              "With --explain or --passes, compile a step of Adam that minimizes this variable.");
DEFINE_string(plugin, "", "Shared libraries of custom operators, as a.so,b.so.");

namespace lodflow {
namespace {

constexpr std::string_view kUsage =
    R"(Lists a program with its shapes and LoD levels, or converts it between binary and text.

  inspect_program MODEL
  inspect_program MODEL --output=model.pbtxt
  inspect_program model.pbtxt --output=__model__
  inspect_program MODEL --graph | dot -Tsvg > model.svg
  inspect_program MODEL --explain
  inspect_program --operator=sequence_pool
)";

void Emit(const std::string& text) {
  if (FLAGS_output.empty()) {
    std::cout << text;
    return;
  }
  const Path file = ExpandHome(FLAGS_output);
  CheckExtension(file, "text", {});
  CheckIsNoPartOfAModel(file);
  WriteFile(file, text);
}

int Main(Names paths) {
  for (const std::string& plugin : SplitList(FLAGS_plugin)) LoadPlugin(ExpandHome(plugin));
  if (WasGiven("operator")) {
    Emit(OperatorHelp(FLAGS_operator));
    return 0;
  }
  if (FLAGS_operators) {
    Emit(FLAGS_output.empty() ? OperatorList() : OperatorPage());
    return 0;
  }
  if (!FLAGS_program.empty()) paths.push_back(FLAGS_program);
  LODFLOW_CHECK(paths.size() == 1, "name one program; see --help");
  const Path file = FindProgram(paths[0]);
  LODFLOW_CHECK(!AreOneFile(ExpandHome(FLAGS_output), file), "--output would overwrite {}", file);
  ProgramDesc program = onnx::IsOnnxFile(file) ? onnx::Import(file).program : ReadProgram(file);
  // A program that cannot run here can still be read and converted.
  Within(file.string(),
         [&] { UnknownOperators(program).empty() ? Verify(program) : LinkBlocks(program); });
  LODFLOW_CHECK(FLAGS_loss.empty() || FLAGS_explain || FLAGS_passes,
                "--loss needs --explain or --passes");
  if (FLAGS_explain || FLAGS_passes) {
    LODFLOW_CHECK(!FLAGS_graph && FLAGS_output.empty(),
                  "--explain goes with neither --graph nor --output");
    Within(file.string(), [&] { Verify(program); });
    std::cout << Explanation(program, FLAGS_passes, FLAGS_loss);
  } else if (FLAGS_graph) {
    Emit(Graph(program));
  } else if (FLAGS_output.empty()) {
    std::cout << Listing(program);
  } else {
    WriteProgram(program, FLAGS_output);
  }
  return 0;
}

}  // namespace
}  // namespace lodflow

int main(int argc, char** argv) {
  return lodflow::RunCommand(argc, argv, lodflow::kUsage, __FILE__, lodflow::Main);
}
