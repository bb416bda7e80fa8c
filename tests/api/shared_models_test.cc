// Files that PaddlePaddle Fluid wrote.
#include "api/model.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"

namespace lodflow::test {
namespace {

std::vector<Path> BinaryPrograms() {
  std::vector<Path> programs;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(SharedFolder() / "models")) {
    const std::string name = entry.path().filename();
    if (name == "__model__" || name.ends_with(".pdmodel") || name.ends_with("_program"))
      programs.push_back(entry.path());
  }
  return programs;
}

TEST(SharedModels, ProgramsSurviveARoundTripByteForByte) {
  SKIP_WITHOUT_SHARED_FILES();
  ASSERT_GE(BinaryPrograms().size(), 14U);
  for (const Path& path : BinaryPrograms()) {
    const std::string bytes = ReadFile(path);
    const ProgramDesc program = ParseProgram(bytes);
    EXPECT_TRUE(SerializeProgram(program) == bytes) << path;
    EXPECT_TRUE(SerializeProgram(ParseProgramText(ProgramText(program))) == bytes) << path;
  }
}

TEST(SharedModels, TextProgramsEqualTheirBinaryTwins) {
  SKIP_WITHOUT_SHARED_FILES();
  for (const std::string name : {"startup", "main", "test", "inference"}) {
    const Path binary = SharedFolder() / "models/ctr-dnn-train" / (name + "_program");
    ProgramDesc a = ReadProgram(binary);
    ProgramDesc b = ReadProgram(binary.string() + ".pbtxt");
    a.stored = b.stored = nullptr;  // The text does not say which of two fields holds the version.
    EXPECT_TRUE(SerializeProgram(a) == SerializeProgram(b)) << name;
  }
}

TEST(SharedModels, ParametersSurviveARoundTripByteForByte) {
  SKIP_WITHOUT_SHARED_FILES();
  size_t tensors = 0;
  for (const Path& path : BinaryPrograms()) {
    const ProgramDesc program = ReadProgram(path);
    const Batch parameters = ReadParametersBeside(program, path);
    tensors += parameters.size();
    const Scratch scratch;
    const bool combined = path.extension() == ".pdmodel";
    WriteModel(program, parameters, scratch / (combined ? path.filename() : "."),
               combined ? Layout::kPdmodel : Layout::kSeparate);
    for (const auto& file : std::filesystem::directory_iterator(scratch / ".")) {
      const Path name = file.path().filename();
      EXPECT_TRUE(ReadFile(file) ==
                  ReadFile(name == "__model__" ? path : path.parent_path() / name))
          << file;
    }
  }
  EXPECT_GE(tensors, 131U);
}

}  // namespace
}  // namespace lodflow::test
