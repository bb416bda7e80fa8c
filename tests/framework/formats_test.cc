#include "api/model.h"
#include "framework/io/program_io.h"
#include "framework/io/tensor_io.h"
#include "tests/support/environment.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using namespace std::string_literals;

std::string Stream(const LoDTensor& tensor) {
  std::string bytes;
  WriteLoDTensor(tensor, bytes);
  return bytes;
}

LoDTensor Read(std::string_view bytes) { return ReadLoDTensor(bytes); }

TEST(TensorStream, HasFluidsBytes) {
  const std::string version = "\0\0\0\0"s;
  const auto u64 = [](char value) { return value + "\0\0\0\0\0\0\0"s; };
  EXPECT_EQ(Stream(Dense("[22.738298416137695]", kFloat32)),
            version + u64(0) + version + "\4\0\0\0\x08\x05\x10\x01\x09\xe8\xb5\x41"s);
  EXPECT_EQ(Stream(Seqs("[[], [7]]", DataType::kUInt8)),
            version + u64(1) + u64(24) + u64(0) + u64(0) + u64(1) + version +
                "\6\0\0\0\x08\x14\x10\x01\x10\x01\x07"s);
}

TEST(TensorStream, KeepsEveryTypeAndRefusesDamage) {
  for (int type = 0; type < kNumDataTypes; ++type) {
    const LoDTensor tensor = Nested("[[[1], []], [[0, 1]]]", static_cast<DataType>(type));
    const std::string bytes = Stream(tensor);
    EXPECT_TENSOR(Read(bytes), tensor, 0);
    for (size_t size = 0; size < bytes.size(); ++size)
      EXPECT_ERROR(Read(bytes.substr(0, size)), "cut short");
  }
  EXPECT_ERROR(Read("version https://git-lfs"), "not a tensor");
}

ProgramDesc WithAttribute(std::string_view attr) {
  return ParseProgramText(
      Format(R"(blocks {{ ops {{ type: "op" attrs {{ name: "a" {} }} }} }})", attr));
}

TEST(ProgramText, InfersAndKeepsEveryKindOfAttribute) {
  const std::map<std::string, std::string> types = {
      {"i: -3", "INT"},
      {"f: 1e-05", "FLOAT"},
      {R"(s: "a\"\'\n\\\303\251\377")", "STRING"},
      {"ints: [1, 2]", "INTS"},
      {"floats: 0.5", "FLOATS"},
      {R"(strings: "x")", "STRINGS"},
      {"b: false", "BOOLEAN"},
      {"bools: true", "BOOLEANS"},
      {"block_idx: 0", "BLOCK"},
      {"l: 9007199254740993", "LONG"},
      {"blocks_idx: 0", "BLOCKS"},
      {"longs: -1", "LONGS"},
      {"float64s: 0.1", "FLOAT64S"},
      {R"(var_name: "v")", "VAR"},
      {R"(vars_name: "v")", "VARS"},
      {"float64: 0.1", "FLOAT64"},
      {"scalar { type: LONG i: 4 }", "SCALAR"},
      {"scalars { type: BOOLEAN b: true }", "SCALARS"},
      {"", "INTS"}};
  for (const auto& [value, type] : types) {
    const ProgramDesc program = WithAttribute(value);
    const std::string text = ProgramText(ParseProgram(SerializeProgram(program)));
    EXPECT_THAT(text, testing::HasSubstr("type: " + type + "\n"));
    EXPECT_EQ(ParseProgramText(text).blocks[0].ops[0].attrs, program.blocks[0].ops[0].attrs)
        << value;
  }
  EXPECT_EQ(WithAttribute("scalar { type: LONG i: 4 }").blocks[0].ops[0].FindAttr("a")->As<int>(),
            4);
}

TEST(ProgramText, TakesAnyLineEndingAndAByteOrderMark) {
  for (const char* end : {"\n", "\r\n", "\r"}) {
    const std::string text =
        Format("\xEF\xBB\xBF# one{0}blocks {{}}{0}{0}# two{0}blocks {{}}", end);
    EXPECT_EQ(ParseProgramText(text).blocks.size(), 2);
    EXPECT_ERROR(ParseProgramText(text + end + "oops: 1"), "line 6");
  }
}

TEST(ProgramText, NamesTheMistake) {
  EXPECT_ERROR(ParseProgramText("blocks {\n  opz {}\n}"), "line 2", "opz");
  EXPECT_ERROR(ParseProgramText("blocks\u00a0{}"), "column 7", "no-break space");
  EXPECT_ERROR(WithAttribute("type: FLOAT i: 3"), "attribute a", "belongs in `f`, not `i`");
  EXPECT_ERROR(ParseProgramText("blocks { idx: 1 }"), "block 0 has idx 1");
  EXPECT_ERROR(ParseProgramText(""), "no blocks");
  EXPECT_ERROR(ParseProgram("blocks { }"), "not a binary program");
  EXPECT_EQ(ParseProgramText("\xEF\xBB\xBF# Saved on Windows\r\nblocks {\r\n}\r\n").blocks.size(),
            1U);
}

TEST(ProgramBinary, AcceptsPackedNumbersAndUnknownFields) {
  const std::string attr =
      "\x0a\x01"
      "a"
      "\x10\x03\x32\x02\x05\x06\xf8\x07\x01";
  const std::string op = "\x1a\x02op\x22"s + static_cast<char>(attr.size()) + attr;
  const std::string block = "\x22"s + static_cast<char>(op.size()) + op;
  const ProgramDesc program = ParseProgram("\x0a"s + static_cast<char>(block.size()) + block);
  EXPECT_EQ(ToString(*program.blocks[0].ops[0].FindAttr("a")), "[5, 6]");
}

Batch Weights(std::string_view second = "[3]") {
  return {{"fc_10.w", Dense("[1, 2]")}, {"fc_2/w", Dense(second)}};
}

Model Small(const Batch& weights) {
  std::string script;
  for (const auto& [name, value] : weights) script += Format("param {0}; y = square({0});", name);
  Model model(Script(script, weights));
  model.SetParameters(weights);
  return model;
}

TEST(ModelLayouts, AreWrittenAndRead) {
  const Scratch scratch;
  Small(Weights()).Save(scratch / "separate");
  Small(Weights()).Save(scratch / "combined", Layout::kCombined);
  Small(Weights()).Save(scratch / "named/net.pdmodel", Layout::kPdmodel);
  const std::string both = Stream(Dense("[1, 2]")) + Stream(Dense("[3]"));
  EXPECT_EQ(ReadFile(scratch / "separate/fc_2/w"), Stream(Dense("[3]")));
  EXPECT_EQ(ReadFile(scratch / "combined/__params__"), both);
  EXPECT_EQ(ReadFile(scratch / "named/net.pdiparams"), both);
  for (const char* path :
       {"separate", "separate/__model__", "combined", "named", "named/net.pdmodel"}) {
    EXPECT_EQ(ToString(Model::Load(scratch / path).Predict({"y"})()["y"]), "[9]") << path;
    Model part = Small({{"fc_2/w", Dense("[0]")}});
    part.LoadParameters(scratch / path);
    EXPECT_EQ(ToString(part.Parameters()["fc_2/w"]), "[3]") << path;
  }
  Small(Weights("[4]")).Save(scratch / "combined");
  EXPECT_EQ(ToString(Model::Load(scratch / "combined").Parameters()["fc_2/w"]), "[4]");
}

TEST(ModelLayouts, AFileThatDoesNotFitIsNamed) {
  const Scratch scratch;
  Small(Weights()).Save(scratch / "m");
  scratch.Write("m/fc_10.w", Stream(Dense("[1, 2, 3]")));
  EXPECT_ERROR(Model::Load(scratch / "m"), "m/fc_10.w", "[3]", "declared as [2]");
  scratch.Write("m/__params__", Stream(Dense("[1, 2]")));
  EXPECT_ERROR(Model::Load(scratch / "m"), "__params__", "'fc_2/w'", "cut short");
  scratch.Write("m/__params__", Stream(Dense("[1, 2]")) + Stream(Dense("[3]")) + "x");
  EXPECT_ERROR(Model::Load(scratch / "m"), "__params__", "1 bytes are left");
  EXPECT_ERROR(Model::Load(scratch / "."), "neither __model__ nor a .pdmodel");
  EXPECT_ERROR(Small(Weights()).LoadParameters(scratch / "."),
               "holds none of the program's parameters");
}

TEST(ModelLayouts, AFailedSaveLeavesTheOldModel) {
  const Scratch scratch;
  Small(Weights()).Save(scratch / "m");
  for (const std::string& name : {"z/../../out"s, (scratch / "out").string(), "__model__"s}) {
    ProgramDesc program = Small(Weights()).program();
    program.blocks[0].AddVar(
        {.name = name, .kind = VarDesc::Kind::kTensor, .dtype = kFloat64, .persistable = true});
    Model model(program);
    model.SetParameters(Weights("[4]"));
    model.SetParameters({{name, Dense("[1]")}});
    EXPECT_ERROR(model.Save(scratch / "m"), "the parameter name", name);
    WriteProgram(program, scratch / "m/other");
    EXPECT_ERROR(Model::Load(scratch / "m/other"), "the parameter name", name);
  }
  EXPECT_FALSE(exists(scratch / "out"));
  EXPECT_EQ(ToString(Model::Load(scratch / "m").Parameters()["fc_2/w"]), "[3]");
  const std::filesystem::recursive_directory_iterator files(scratch / "m");
  EXPECT_EQ(std::distance(begin(files), end(files)), 5);
}

TEST(ModelLayouts, OnlyTheForwardProgramIsSaved) {
  const Scratch scratch;
  const Batch feeds = {{"w", Dense("[3]")}, {"lr", Dense("[0.5]")}};
  const Model model(
      Script("param w; y = square(w); g = fill_any_like(w, value=2); w = sgd(w, g, lr)", feeds));
  EXPECT_ERROR(model.Save(scratch / "m"), "'w' is not set");
  model.Predict({"y"})(feeds);
  model.Save(scratch / "m");
  const Function predict = Model::Load(scratch / "m").Predict({"y"});
  for (int run = 0; run < 2; ++run) EXPECT_EQ(ToString(predict()["y"]), "[4]");
}

}  // namespace
}  // namespace lodflow::test
