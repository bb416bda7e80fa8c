// lodflow's own limits, and those of `ulimit`, as a user of the commands meets them.
#include "framework/io/program_io.h"
#include "tests/support/process.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::HasSubstr;

std::string Brackets(int depth) { return std::string(depth, '[') + '7' + std::string(depth, ']'); }

class Limits : public testing::Test {
 protected:
  // Runs a command after some of the shell's, such as `ulimit -v 1000`. No limit on the size of
  // files applies to its messages.
  static Outcome After(const std::string& setup, const std::string& name, Names arguments,
                       std::string_view input = "") {
    const std::string script =
        Format(R"(set -o pipefail; {{ ({}; exec "$0" "$@") 2>&1 >&3 | cat >&2; }} 3>&1)", setup);
    arguments.insert(arguments.begin(), {"-c", script, BuildFolder() / "bin" / name});
    return Command("/bin/bash", arguments, input);
  }

  Outcome Run(const std::string& setup, const ProgramDesc& program, Names flags = {},
              std::string_view input = "") const {
    WriteProgram(program, scratch_ / "net");
    flags.insert(flags.begin(), {Flag("program", scratch_ / "net"), "--fetch=y", "--threads=1"});
    return After(setup, "run_program", flags, input);
  }

  static ProgramDesc Echo(int levels) {
    ProgramDesc program = Script("y = assign(x)", {{"x", Dense("[1]", kInt64)}});
    program.blocks[0].FindVar("x")->lod_level = levels;
    return program;
  }

  Outcome RunLevels(const std::string& setup, int levels, int depth) const {
    return Run(setup, Echo(levels), {"--feed=-"}, Format("{{\"x\": {}}}", Brackets(depth)));
  }

  static ProgramDesc Loops(int depth,
                           std::string body = "y = assign(yes); yes = logical_not(yes)") {
    for (int i = 0; i < depth; ++i) body = Format("while(yes) {{ {} }}", body);
    return Script("yes = fill_constant(shape=[1], dtype=0, value=1); var y; " + body, {});
  }

  static ProgramDesc Floats(int64_t count) {
    return Script(Format("y = fill_constant(shape=[{}])", count), {});
  }

  Scratch scratch_;
};

TEST_F(Limits, EachIsNamedAndCanBeSet) {
  const std::string small_files = "export LODFLOW_MAX_FILE_BYTES=5000";
  ExpectFailure(Run(small_files, Echo(0), {"--program=/dev/zero"}),
                {"/dev/zero", "limit of 5000 (LODFLOW_MAX_FILE_BYTES)"});
  ExpectFailure(Run(small_files, Echo(0), {"--feed=/dev/zero"}),
                {"line 1", "LODFLOW_MAX_FILE_BYTES"});
  ExpectFailure(Run("export LODFLOW_MAX_FILE_BYTES='5 GB'", Echo(0)),
                {"is '5 GB'", "whole number"});
  ExpectFailure(Run("export LODFLOW_MAX_MEMORY_BYTES=50000000", Floats(100'000'000)),
                {"(fill_constant)", "out of memory", "(LODFLOW_MAX_MEMORY_BYTES)"});
  ExpectFailure(
      Run("export LODFLOW_MAX_LOOP_STEPS=1000", Loops(1, "y = assign(yes); yes = assign(y)")),
      {"(while)", "limit of 1000 (LODFLOW_MAX_LOOP_STEPS)"});

  ExpectFailure(Run(":", Loops(33)), {"limit of 32 (LODFLOW_MAX_BLOCK_DEPTH)"});
  EXPECT_EQ(Run("export LODFLOW_MAX_BLOCK_DEPTH=33", Loops(33)).status, 0);

  EXPECT_THAT(RunLevels(":", 64, 65).out, HasSubstr("[7]"));
  ExpectFailure(RunLevels(":", 65, 66), {"variable 'x'", "limit of 64 (LODFLOW_MAX_LOD_LEVELS)"});
  EXPECT_THAT(RunLevels("export LODFLOW_MAX_LOD_LEVELS=100", 100, 101).out, HasSubstr("[7]"));
  ExpectFailure(Run("export LODFLOW_MAX_LOD_LEVELS=1", Echo(1), {"--feed=-"},
                    R"({"x": {"shape": [0], "data": [], "lod": [[0], [0]]}})"),
                {"has 2 levels", "limit of 1 (LODFLOW_MAX_LOD_LEVELS)"});

  ExpectFailure(RunLevels(":", 0, 100'000), {"column 86", "limit of 80 (LODFLOW_MAX_JSON_DEPTH)"});
  EXPECT_THAT(RunLevels("export LODFLOW_MAX_JSON_DEPTH=3", 1, 2).out, HasSubstr("[7]"));
  ExpectFailure(RunLevels("export LODFLOW_MAX_JSON_DEPTH=3", 2, 3),
                {"limit of 3 (LODFLOW_MAX_JSON_DEPTH)"});
}

TEST_F(Limits, NoSettingLetsNestingOverflowTheStack) {
  const std::string highest =
      "for limit in BLOCK_DEPTH LOD_LEVELS JSON_DEPTH; do export LODFLOW_MAX_$limit=999999999; "
      "done";
  ExpectFailure(Run(highest, Loops(257)),
                {"limit of 256 (LODFLOW_MAX_BLOCK_DEPTH, which goes no higher)"});
  EXPECT_THAT(Run(highest, Loops(256), {"--optimize=false"}).out, HasSubstr("[true]"));
  ExpectFailure(RunLevels(highest, 1001, 1002), {"limit of 1000 (LODFLOW_MAX_LOD_LEVELS, which"});
  EXPECT_THAT(RunLevels(highest, 1000, 1001).out, HasSubstr("[7]"));
  ExpectFailure(RunLevels(highest, 0, 1'000'000), {"limit of 2000 (LODFLOW_MAX_JSON_DEPTH, which"});
  ExpectFailure(RunLevels(highest, 0, 1999), {"nested 1999 deep"});
}

#ifdef __has_feature
#define LODFLOW_HAS_SHADOW_MEMORY \
  (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer))
#else
#define LODFLOW_HAS_SHADOW_MEMORY (__SANITIZE_ADDRESS__ || __SANITIZE_THREAD__)
#endif

TEST_F(Limits, UnderALimitOnMemoryEachRefusalIsAnError) {
#if LODFLOW_HAS_SHADOW_MEMORY
  GTEST_SKIP() << "a sanitizer cannot start under `ulimit -v`";
#endif
  const std::string tight = "ulimit -v 100000";
  const std::string_view hint = "`ulimit -v` allows 102400000 bytes";
  ExpectFailure(Run(tight, Floats(1'000'000'000)),
                {"(fill_constant)", "limit of 102400000 (LODFLOW_MAX_MEMORY_BYTES)"});
  ExpectFailure(Run(tight, Floats(22'000'000)), {"(fill_constant)", "out of memory", hint});
  ExpectFailure(Run(tight, Echo(0), {"--program=/dev/zero"}), {"out of memory", hint});
  ExpectFailure(Run(tight, Echo(0), {"--feed=/dev/zero"}), {"line 1: out of memory", hint});
  resize_file(scratch_.Write("huge.json", ""), uintmax_t{1} << 30);
  ExpectFailure(Run(tight, Echo(0), {Flag("feed", scratch_ / "huge.json")}),
                {"huge.json", "limit of 51200000 (LODFLOW_MAX_FILE_BYTES)"});
  ExpectFailure(Run(tight, Loops(33)), {"LODFLOW_MAX_BLOCK_DEPTH"});
  ExpectFailure(RunLevels(tight, 2'000'000'000, 1), {"LODFLOW_MAX_LOD_LEVELS"});
  ExpectFailure(RunLevels(tight, 0, 5'000'000), {"LODFLOW_MAX_JSON_DEPTH"});

  // The first line fits in memory, and its values do not.
  std::string lines = "{\"x\": [";
  for (int i = 0; i < 500'000; ++i) lines += "1,1,1,1,1,1,1,1,1,1,";
  const Outcome outcome =
      Run(tight, Echo(0), {"--feed=-", "--keep_going"}, lines + "1]}\n{\"x\": [7]}");
  ExpectMentions(outcome.out, {"line 1: out of memory", hint, "[7]"});
}

// Were memory taken first, the limit on it would be the cause.
TEST_F(Limits, AFileThatClaimsMoreThanItHasTakesNoMemory) {
  ProgramDesc program = Echo(0);
  program.blocks[0].FindVar("x")->persistable = true;
  using namespace std::string_literals;
  const std::string zeros(4, '\0');
  const std::string many = "\0\0\0\0\0\1\0\0"s;  // 2^40.
  const std::string rows =
      zeros + zeros + zeros + zeros + "\x09\0\0\0\x08\x03\x10\x80\x80\x80\x80\x80\x20"s;
  const std::string little = "export LODFLOW_MAX_MEMORY_BYTES=50000000";
  for (const std::string& claim : {rows, zeros + "\1\0\0\0"s + zeros + many}) {
    scratch_.Write("x", claim);
    ExpectFailure(Run(little, program), {"parameter 'x'", "cut short", "and 0 are left"});
  }
  scratch_.Write("x", zeros + many);
  ExpectFailure(Run(little, program),
                {"claims 1099511627776 LoD levels", "LODFLOW_MAX_LOD_LEVELS"});
  remove(scratch_ / "x");
  scratch_.Write("checkpoint", "lodflow checkpoint\n\1\0\0\0"s + std::string(16, '\0') + many);
  ExpectFailure(Run(little, program, {Flag("checkpoint", scratch_ / "")}),
                {"checkpoint", "cut short"});
}

// `ulimit -f` makes a write fail as a full disk does.
TEST_F(Limits, AFileThatCannotBeWrittenIsAnErrorAndTheOldOneStays) {
  const Path net = scratch_ / "net";
  for (const auto& [flag, target, file] : {std::array{"output", "out.npz", "out.npz"},
                                           {"save", "m", "m/__model__"},
                                           {"save", "m.pdmodel", "m.pdmodel"}}) {
    scratch_.Write(file, "old");
    const Outcome outcome =
        Run("ulimit -f 0; exec >/dev/null", Floats(1), {Flag(flag, scratch_ / target)});
    ExpectFailure(outcome, {"cannot write", target, "File too large"});
    EXPECT_EQ(ReadFile(scratch_ / file), "old");
  }
  for (const char* flag : {"output", "profile"}) {
    ExpectFailure(Run("ulimit -f 0; exec >/dev/null", Floats(1), {Flag(flag, scratch_ / flag)}),
                  {"cannot write", "File too large"});
  }
  const std::string to_old = Flag("output", scratch_.Write("old.txt", "old"));
  for (const Names& arguments :
       {Names{net, to_old}, {net, to_old, "--graph"}, {"--operators", to_old}}) {
    ExpectFailure(After("ulimit -f 0", "inspect_program", arguments),
                  {"old.txt", "File too large"});
    EXPECT_EQ(ReadFile(scratch_ / "old.txt"), "old");
  }
  for (const Names& arguments : {Names{net}, {"--help"}}) {
    ExpectFailure(After("exec >/dev/full", "inspect_program", arguments),
                  {"standard output", "No space left"});
  }
  ExpectFailure(Run("exec >/dev/full", Floats(1)), {"the results", "No space left"});
}

}  // namespace
}  // namespace lodflow::test
