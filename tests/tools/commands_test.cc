// run_program and inspect_program, as a user runs them.
#include <rapidjson/document.h>

#include <fstream>

#include "framework/io/json.h"
#include "framework/io/program_io.h"
#include "tests/support/environment.h"
#include "tests/support/process.h"
#include "tests/support/script.h"
#include "tests/support/tensors.h"

namespace lodflow::test {
namespace {

using testing::HasSubstr;

std::string Line(const std::string& name, const LoDTensor& tensor) {
  return ToJson({name}, {&tensor, 1}) + "\n";
}

// Sums the table's rows for each sequence of ids. The table starts as [1, 2, 3].
class RunProgram : public OnEachPlace {
 protected:
  RunProgram() {
    const Batch declared = {{"ids", Seqs("[[0]]", kInt64)}, {"w", Column("[1, 2, 3]")}};
    ProgramDesc program = Script(
        "param w; rows = lookup_table(w, ids); y = sequence_pool(rows, pooltype=SUM)", declared);
    program.blocks[0].ops.push_back({"fetch", {{"X", {"y"}}}});
    WriteProgram(program, scratch_ / "net.pbtxt");
    WriteProgram(Script("w = assign_value(shape=[3, 1], dtype=6, fp32_values=[1, 2, 3])", {}),
                 scratch_ / "init");
  }

  Outcome Run(Names flags, std::string_view input = "", const Settings& settings = {}) const {
    flags.insert(flags.begin(),
                 {Flag("program", scratch_ / "net.pbtxt"), Flag("startup", scratch_ / "init"),
                  "--feed=-", "--place=" + ToString(place())});
    return CommandWith(settings, "run_program", flags, input);
  }

  Scratch scratch_;
};
ON_EACH_PLACE(RunProgram);

TEST_P(RunProgram, PrintsALineForEachBatch) {
  const std::string lines = "\xEF\xBB\xBF{\"ids\": [[0, 2], []]}\r\n\r\n{\"ids\": [[1]]}";
  const std::string results = Line("y", Column("[4, 0]")) + Line("y", Column("[2]"));
  const Outcome piped = Run({}, lines);
  EXPECT_EQ(piped.status, 0);
  EXPECT_EQ(piped.out + piped.err, results);
  EXPECT_EQ(Run({"--epochs=2", "--optimize=false", "--threads=1"}, lines).out, results + results);
  EXPECT_EQ(Run({Flag("feed", scratch_.Write("a.jsonl", lines)), "--epochs=2",
                 Flag("output", scratch_ / "out.jsonl")})
                .out,
            "");
  EXPECT_EQ(ReadFile(scratch_ / "out.jsonl"), results + results);
  EXPECT_EQ(
      Run({Flag("feed", scratch_.Write("A.JSON", "{\n\"ids\":\n[[1]]\n}\n")), "--fetch=rows, rows"})
          .out,
      Line("rows", Seqs("[[2]]")));
}

TEST_P(RunProgram, ServesStreamsByKey) {
  const auto line = [](std::string_view fields, const std::string& name, const LoDTensor& tensor) {
    return Format("{{{}, {}", fields, Line(name, tensor).substr(1));
  };
  const std::string lines = R"({"key": "a\"", "ids": [0, 2]}
{"ids": [[1]], "key": 7}
{"key": 7, "ids": [3]}
{"ids": [1]}
{"key": "a\"", "ids": [1], "close": true}
{"key": "a\"", "close": true})";
  const Outcome outcome = Run({"--streams", "--keep_going"}, lines);
  EXPECT_EQ(outcome.status, 1);
  ExpectMentions(
      outcome.out,
      {line(R"("key": "a\"")", "y", Column("[4]")) + line(R"("key": 7)", "y", Column("[2]")),
       R"({"key": 7, "error": "standard input, line 3: )",
       "line 4: a line must be an object with the",
       line(R"("key": "a\"", "close": true)", "y", Column("[6]")), "line 6: there is no open",
       line(R"("key": 7, "close": true)", "y", Column("[2]"))});
  const Outcome ended = Run({"--streams"}, lines);
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.out, HasSubstr(line(R"("key": 7, "close": true)", "y", Column("[2]"))));
  ExpectFailure(Run({"--window=3"}), {"--window needs --streams"});
  ExpectFailure(Run({"--streams", "--minimize=y"}), {"--minimize cannot go with --streams"});
}

TEST(RunProgramOnOnnx, ServesStreamsWithNamedState) {
  SKIP_WITHOUT_SHARED_FILES();
  const std::string frame = Format("[{}]", Join(std::vector<double>(576, 0.25)));
  const std::string line = Format("{{\"key\": \"a\", \"sr\": 16000, \"input\": {}}}\n", frame);
  const auto serve = [](const std::string& lines, const Path& initial = {}) {
    return Command("run_program",
                   {Flag("program", SharedFolder() / "onnx/silero-vad/model.onnx"), "--streams",
                    "--state=stateN:state", "--feed=-", Flag("initial", initial)},
                   lines)
        .out;
  };
  const std::string first = serve(line);
  EXPECT_THAT(first, HasSubstr(R"({"key": "a", "output": {"dtype": "float32", "shape": [1, 1])"));
  EXPECT_THAT(serve(line + line),
              testing::AllOf(testing::StartsWith(first), testing::Ne(first + first)));
  EXPECT_THAT(serve(line + "{\"key\": \"a\", \"close\": true}\n" + line),
              testing::EndsWith("}\n" + first));

  const Scratch scratch;
  const Path initial = scratch / "initial.json";
  const std::string layer = Format("[[{}]]", Join(std::vector<double>(128, 0.5)));
  std::ofstream(initial) << Format("{{\"state\": [{}, {}]}}", layer, layer);
  EXPECT_THAT(serve(line, initial), testing::AllOf(HasSubstr("\"output\""), testing::Ne(first)));
}

TEST_P(RunProgram, KeepsGoingOnlyWhenAsked) {
  const std::string lines = "{\"ids\": [[0, 3]]}\n{\"i\\\"d\": 1}\n{\"ids\": [[1]]}\n";
  ExpectFailure(Run({}, lines), {"standard input, line 1", "lookup_table", "id 3"});
  const Outcome outcome = Run({"--keep_going"}, lines);
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, testing::StartsWith(R"({"error": "standard input, line 1: )"));
  EXPECT_THAT(outcome.out,
              testing::EndsWith("line 2: feed 'i\\\"d': the program has no such variable\"}\n" +
                                Line("y", Column("[2]"))));
}

TEST_P(RunProgram, DifferentiatesTrainsSavesAndReloads) {
  const std::string batch = "{\"ids\": [[0, 0], [2]]}\n";
  EXPECT_EQ(Run({"--backward=y", "--fetch=w@GRAD"}, batch).out,
            Line("w@GRAD", Column("[2, 0, 1]")));
  for (const Path& saved : {scratch_ / "model", scratch_ / "model.pdmodel"}) {
    const Outcome trained = Run({"--minimize=y", "--optimizer=sgd", "--learning_rate=0.5",
                                 "--epochs=2", Flag("save", saved)},
                                batch);
    EXPECT_EQ(trained.out, Line("y", Column("[2, 3]")) + Line("y", Column("[0, 2.5]")));
    ExpectMentions(trained.err, {"epoch 1/2", "y 5.0000", "epoch 2/2"});
    const std::string after = Line("y", Column("[-2, 2]"));
    EXPECT_EQ(Run({Flag("program", saved), "--startup="}, batch).out, after);
    EXPECT_EQ(Run({Flag("params", saved)}, batch).out, after);
  }
}

TEST_P(RunProgram, SavesWithoutAFeed) {
  EXPECT_EQ(Run({"--feed=", Flag("save", scratch_ / "model")}).status, 0);
  EXPECT_EQ(Run({Flag("program", scratch_ / "model"), "--startup=", "--feed=", "--fetch=w"}).out,
            Line("w", Column("[1, 2, 3]")));
}

TEST_P(RunProgram, RepeatEndsWithTheMedianTime) {
  const Outcome outcome = Run({"--repeat=3"}, "{\"ids\": [[1]]}");
  EXPECT_EQ(outcome.out, Line("y", Column("[2]")));
  EXPECT_THAT(outcome.err, testing::MatchesRegex("\\{\"median_us\": [0-9.]+\\}\n"));
}

TEST_P(RunProgram, ReadsLinesOfAnyLength) {
  const std::string batch = "{\"ids\": [[1]]}";
  std::string lines;
  std::string results;
  for (const size_t length : {4094, 4095, 4096, 4097, 8190, 20000, 4095}) {
    lines += (lines.empty() ? "" : "\n") + std::string(length - batch.size(), ' ') + batch;
    results += Line("y", Column("[2]"));
  }
  EXPECT_EQ(Run({}, lines).out, results);
}

TEST_P(RunProgram, JoinsBatchesInAnArchiveThatItCanRead) {
  const Path archive = scratch_ / "out.npz";
  const Outcome written = Run({"--fetch=ids", Flag("output", archive)},
                              "{\"ids\": [[0, 2], []]}\n{\"ids\": []}\n{\"ids\": [[1]]}");
  EXPECT_EQ(written.out + written.err, "");
  EXPECT_EQ(Run({Flag("feed", archive)}).out, Line("y", Column("[4, 0, 2]")));

  const std::string bytes = ReadFile(archive);
  ExpectFailure(Run({Flag("output", archive)}, "{\"ids\": [[1]]}\n{\"ids\": [[9]]}"), {"id 9"});
  ExpectFailure(Run({Flag("output", archive), "--keep_going"}), {"cannot show a bad batch"});
  EXPECT_EQ(ReadFile(archive), bytes);
  ExpectFailure(Run({Flag("feed", scratch_.Write("cut.npz", bytes.substr(0, 200)))}),
                {"cut.npz", "cut short"});
}

TEST_P(RunProgram, ResumesFromItsCheckpoint) {
  const auto train = [&](int epochs, const std::string& folder) {
    return Run({"--minimize=y", "--fetch=w", Format("--epochs={}", epochs),
                Flag("checkpoint", scratch_ / folder), Flag("save", scratch_ / folder / "model")},
               "{\"ids\": [[0, 0]]}\n{\"ids\": [[2, 0]]}");
  };
  const Outcome unbroken = train(5, "unbroken");
  const Outcome first = train(2, "broken");
  const Outcome rest = train(5, "broken");
  EXPECT_EQ(first.out + rest.out, unbroken.out);
  ExpectMentions(rest.err, {"resuming after epoch 2", "epoch 3/5"});
  EXPECT_EQ(train(5, "broken").out, "");
  for (const char* file : {"checkpoint", "model/w"}) {
    EXPECT_EQ(ReadFile(scratch_ / "broken" / file), ReadFile(scratch_ / "unbroken" / file));
  }
  scratch_.Write("broken/checkpoint", "junk");
  ExpectFailure(train(5, "broken"), {"broken/checkpoint", "not a checkpoint"});
}

TEST_P(RunProgram, InferenceReadsACheckpointAndNeverWritesOne) {
  const std::string batch = "{\"ids\": [[1]]}";
  const std::string checkpoint = Flag("checkpoint", scratch_ / "run");
  ExpectFailure(Run({checkpoint}, batch), {"only training writes one"});
  const Names train = {"--minimize=y", "--optimizer=sgd", "--learning_rate=1", checkpoint};
  Run(train, batch);
  const std::string state = ReadFile(scratch_ / "run/checkpoint");
  const std::string line = Line("y", Column("[1]"));
  EXPECT_EQ(Run({checkpoint, "--epochs=2"}, batch).out, line + line);
  EXPECT_EQ(ReadFile(scratch_ / "run/checkpoint"), state);
}

TEST_P(RunProgram, EarlierResultsSurviveAFailedStartAndAResumedRun) {
  const Path file = scratch_ / "log.jsonl";
  const auto train = [&](int epochs, const std::string& input) {
    Run({"--minimize=y", "--optimizer=sgd", "--learning_rate=1", Format("--epochs={}", epochs),
         Flag("checkpoint", scratch_ / "run"), Flag("output", file)},
        input);
  };
  train(1, "{\"ids\": [[1]]}");
  ExpectFailure(Run({Flag("output", file)}, "{}"), {"needs 'ids'"});
  train(2, "{\"ids\": [[1]]}");
  EXPECT_EQ(ReadFile(file), Line("y", Column("[2]")) + Line("y", Column("[1]")));
}

TEST_P(RunProgram, SaysWhichParametersOfASavedModelComeFromTheStartupProgram) {
  Run({"--feed=", Flag("save", scratch_ / "model")});
  remove(scratch_ / "model/w");
  EXPECT_THAT(Run({Flag("program", scratch_ / "model")}, "{\"ids\": [[1]]}").err,
              HasSubstr("did not set the parameters w"));
}

TEST_P(RunProgram, InfersInEvalMode) {
  WriteProgram(
      Script("y = dropout(x, dropout_implementation=upscale_in_train)", {{"x", Dense("[1]")}}),
      scratch_ / "net.pbtxt");
  EXPECT_EQ(Run({"--startup=", "--fetch=y"}, R"({"x": [1, 2, 3, 4, 5, 6]})").out,
            Line("y", Dense("[1, 2, 3, 4, 5, 6]")));
}

// Each step multiplies w by -1999, and the loss is its square.
TEST_P(RunProgram, TrainingThatDivergesSavesNothing) {
  const Batch declared = {{"x", Dense("[1]", kFloat32)}, {"w", Dense("[1]", kFloat32)}};
  WriteProgram(Script("param w; p = elementwise_mul(x, w); y = square(p)", declared),
               scratch_ / "net.pbtxt");
  WriteProgram(Script("w = fill_constant(shape=[1], value=1)", {}), scratch_ / "init");
  const auto train = [&](const std::string& lines, const std::string& flag) {
    return Run({"--minimize=y", "--optimizer=sgd", Flag("save", scratch_ / "model"), flag}, lines);
  };
  for (const std::string flag : {"--keep_going", "--nokeep_going"}) {
    std::string lines;
    for (int i = 0; i < 8; ++i) lines += "{\"x\": [1000]}\n";
    const Outcome slowly = train(lines, flag);
    ExpectMentions(slowly.err, {"the loss is inf", "diverged"});
    const Outcome at_once = train("{\"x\": [1]}\n{\"x\": [1e30]}\n{\"x\": [1]}", flag);
    ExpectMentions(at_once.err, {"line 2", "not finite"});
    EXPECT_EQ(slowly.status + at_once.status, 2);
    EXPECT_FALSE(exists(scratch_ / "model/w"));
  }
  EXPECT_EQ(train("{\"x\": [NaN]}\n{\"x\": [0]}", "--keep_going").status, 1);
  EXPECT_TRUE(exists(scratch_ / "model/w"));
}

TEST_P(RunProgram, AnEpochInWhichEveryBatchFailsDoesNotCount) {
  const Outcome outcome =
      Run({"--minimize=y", "--keep_going", Flag("checkpoint", scratch_ / "run")},
          "{\"ids\": [[7]]}\n{\"idz\": [[1]]}");
  EXPECT_THAT(outcome.err, HasSubstr("every batch of epoch 1 failed"));
  EXPECT_FALSE(exists(scratch_ / "run/checkpoint"));
}

TEST_P(RunProgram, ResultsOverwriteNoModel) {
  const std::string batch = "{\"ids\": [[1]]}";
  for (const char* name : {"model", "other"}) Run({"--feed=", Flag("save", scratch_ / name)});
  const std::string weights = ReadFile(scratch_ / "model/w");
  for (const char* flag : {"output", "profile"}) {
    for (const char* file : {"model/w", "model/__model__", "other/w", "other/__model__", "new/w"}) {
      ExpectFailure(Run({Flag("program", scratch_ / "model"), Flag("save", scratch_ / "new"),
                         Flag(flag, scratch_ / file)},
                        batch),
                    {"would overwrite", file});
    }
  }
  ExpectFailure(
      Command("inspect_program", {scratch_ / "model", Flag("output", scratch_ / "model/w")}),
      {"would overwrite"});
  EXPECT_EQ(ReadFile(scratch_ / "model/w"), weights);
  ExpectFailure(Run({Flag("output", scratch_ / "y.csv")}, batch), {"does not write results"});
  EXPECT_EQ(Run({"--output=~/y.jsonl"}, batch, {{"HOME", scratch_ / "."}}).status, 0);
  EXPECT_EQ(ReadFile(scratch_ / "y.jsonl"), Line("y", Column("[2]")));
}

TEST_P(RunProgram, WritesAProfile) {
  const Outcome outcome = Run(
      {"--minimize=y", "--epochs=3", Flag("profile", scratch_ / "trace.json")}, "{\"ids\": [[1]]}");
  ExpectMentions(outcome.err, {"3  block 0, operator 0 (lookup_table)\n", "3  operator adam\n"});
  rapidjson::Document trace;
  ASSERT_FALSE(trace.Parse(ReadFile(scratch_ / "trace.json").c_str()).HasParseError());
  const auto& events = trace["traceEvents"];
  EXPECT_STREQ(events[0]["name"].GetString(), "lookup_table");
  EXPECT_STREQ(events[events.Size() - 1]["name"].GetString(), "adam");
  EXPECT_LT(events[0]["ts"].GetDouble(), events[1]["ts"].GetDouble());
}

TEST_P(RunProgram, NamesTheFirstOperatorToProduceANan) {
  WriteProgram(Script("a = scale(x); b = sqrt(a); y = tanh(b)", {{"x", Dense("[1]")}}),
               scratch_ / "net.pbtxt");
  const Names flags = {"--startup=", "--fetch=y", "--check_nan"};
  EXPECT_EQ(Run(flags, R"({"x": [0]})").out, Line("y", Dense("[0]")));
  ExpectFailure(Run(flags, R"({"x": [4, -1]})"), {"operator 1 (sqrt)", "Out ('b') has a NaN"});
  ExpectFailure(Run(flags, R"({"x": [NaN]})"), {"operator 0 (scale)", "so has input X ('x')"});
}

TEST_P(RunProgram, NamesFilesThatAreSomethingElse) {
  const std::string pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n";
  ExpectFailure(Run({}, pointer), {"line 1", "Git LFS pointer"});
  ExpectFailure(Run({Flag("program", scratch_.Write("lfs/__model__", pointer))}),
                {"Git LFS pointer"});
  scratch_.Write("weights/w", pointer);
  ExpectFailure(Run({Flag("params", scratch_ / "weights")}), {"weights/w", "Git LFS pointer"});
  scratch_.Write("new/inference.json", R"({"base_code":{"magic":"pir","version":1},"program":{}})");
  scratch_.Write("new/inference.pdiparams", "");
  ExpectFailure(Run({Flag("program", scratch_ / "new")}), {"inference.json", "Paddle 3"});

  using namespace std::string_view_literals;
  const auto fed = [&](const char* name, std::string_view bytes) {
    return Run({Flag("feed", scratch_.Write(name, bytes))});
  };
  ExpectFailure(fed("a.jsonl", "{\"ids\": [[1]]}\r{\"ids\": [[2]]}\r"), {"carriage return alone"});
  ExpectFailure(fed("a.json", "{\"ids\": [[1]]}\n{\"ids\": [[2]]}\n"), {"ends in .jsonl"});
  ExpectFailure(fed("a.npy", "\x93NUMPY\1\0v\0{'descr': '<i8'}\n"sv), {"a.npy", "numpy.savez"});
  ExpectFailure(fed("a.jsonl.gz", "\x1f\x8b\x08\0\0\0"sv), {"gzip", "unpack it"});
  const Path weights = scratch_.Write("w.safetensors", "\x40\0\0\0\0\0\0\0{\"w\": {}}"sv);
  ExpectFailure(Run({Flag("params", weights)}), {"a safetensors file"});
  Run({"--minimize=y", Flag("checkpoint", scratch_ / "run")}, "{\"ids\": [[1]]}");
  for (const char* path : {"run", "run/checkpoint"}) {
    ExpectFailure(Run({Flag("params", scratch_ / path)}), {"a checkpoint", "--checkpoint"});
  }
}

TEST_P(RunProgram, NamesTheLineOfAMistakeInABatchOfSeveralLines) {
  const Path feed =
      scratch_.Write("a.json", "{\r\n  \"ids\": [\r\n    [1],\r\n    [2.5]\r\n  ]\r\n}");
  ExpectFailure(Run({Flag("feed", feed)}),
                {"a.json: line 4: feed 'ids': 2.5 is not an exact int64"});
}

TEST_P(RunProgram, SuggestsTheNearestName) {
  ExpectFailure(Run({}, R"({"idz": [[1]]})"), {"feed 'idz'", "did you mean 'ids'?"});
  ExpectFailure(Run({"--fetch=rosw"}), {"did you mean 'rows'?"});
  const std::string text = ReadFile(scratch_ / "net.pbtxt");
  const auto misspelt = [&](const std::string& right, const std::string& wrong) {
    const std::string changed = std::string(text).replace(text.rfind(right), right.size(), wrong);
    return Run({Flag("program", scratch_.Write("slip.pbtxt", changed))}, R"({"ids": [[1]]})");
  };
  ExpectFailure(misspelt("sequence_pool", "sequence_pol"),
                {"slip.pbtxt", "did you mean 'sequence_pool'?"});
  ExpectFailure(misspelt("\"rows", "\"row"),
                {"operator 1 (sequence_pool)", "did you mean 'rows'?"});
  ExpectFailure(misspelt("\"Ids", "\"ids"), {"input Ids is missing; is 'ids' meant for it?"});
  ExpectMentions(misspelt("pooltype", "pool_type").err,
                 {"slip.pbtxt", "'pool_type' is unknown, and ignored; did you mean 'pooltype'?"});
}

TEST_P(RunProgram, EachMistakeGivesOneMessage) {
  const std::string batch = "{\"ids\": [[1]]}";
  const Path feed = scratch_.Write("a.jsonl", batch);
  ExpectFailure(Run({"--program="}), {"--program is missing"});
  ExpectFailure(Run({"--program=nowhere.pbtxt"}), {"nowhere.pbtxt", "No such file"});
  ExpectFailure(Run({"--feed=nowhere.jsonl"}), {"nowhere.jsonl", "No such file"});
  ExpectFailure(Run({"--startup="}, batch), {"needs the parameters 'w'"});
  ExpectFailure(Run({}, "{\r\n\"ids\": [[1]]\r\n}"), {"one whole batch on each line"});
  ExpectFailure(Run({}, "# ids\n"), {"line 1", "column 1", "at \"# ids\""});
  ExpectFailure(Run({"--minimize=y"}, "\n"), {"no batches to train on"});
  EXPECT_THAT(Run({}, "").err, HasSubstr("has no batches"));
  ExpectFailure(Run({}, "{}"), {"needs 'ids'"});
  ExpectFailure(Run({"--fetch=z"}, batch), {"cannot fetch 'z'"});
  ExpectFailure(Run({"--fetch=w@GRAD"}, batch), {"no backward pass"});
  ExpectFailure(Run({"--place=gpu"}), {"unknown place 'gpu'"});
  ExpectFailure(Run({"--place=cuda:99"}),
                {Unavailable(Place::Cuda()).empty() ? "no cuda:99" : "CUDA is not available"});
  ExpectFailure(Run({"--minimize=y", "--optimizer=lion"}), {"unknown optimizer 'lion'"});
  ExpectFailure(Run({"--minimize=y", "--repeat=2"}), {"--repeat cannot go with --minimize"});
  ExpectFailure(Run({"--minimize=y", Flag("save", feed)}, batch), {"cannot write"});
  ExpectFailure(Run({"--plugin=nowhere.so"}), {"cannot load", "nowhere.so"});
  ExpectFailure(Run({"--output=/dev/full"}, batch), {"cannot write the results"});
  ExpectFailure(Run({"--profile=/dev/full"}, batch), {"cannot write /dev/full", "No space left"});
  ExpectFailure(Run({"--save="}), {"--save names no folder"});
  ExpectFailure(Run({"stray"}), {"unexpected argument 'stray'"});
  ExpectFailure(Run({"--no_such_flag"}), {"no_such_flag"});
  ExpectFailure(Run({Flag("feed", feed), Flag("output", feed)}), {"would overwrite"});
  EXPECT_EQ(ReadFile(feed), batch);
}

TEST_P(RunProgram, RefusesSequencesThatDoNotLineUp) {
  WriteProgram(Script("y = elementwise_add(a, b)", {{"a", Seqs("[[1]]")}, {"b", Seqs("[[1]]")}}),
               scratch_ / "net.pbtxt");
  ExpectFailure(Run({"--startup=", "--fetch=y"}, R"({"a": [[1], [2]], "b": [[1, 2]]})"),
                {"'a'", "'b'", "do not line up"});
}

TEST_P(RunProgram, TrainsAnOperatorFromAPlugin) {
  const Path plugin = BuildFolder() / "lib/libsequence_decay.so";
  Names flags = {"--program=examples/plugin/model.pbtxt",
                 "--startup=examples/plugin/startup.pbtxt",
                 "--feed=examples/plugin/batch.json",
                 "--minimize=loss",
                 "--learning_rate=0.02",
                 "--epochs=400",
                 Flag("save", scratch_ / "model")};
  ExpectFailure(Run(flags), {"operators that lodflow does not have: sequence_decay"});
  flags.push_back(Flag("plugin", plugin));
  const Outcome outcome = Run(flags);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Path saved = scratch_ / "model/__model__";
  EXPECT_TENSOR(ReadParametersBeside(ReadProgram(saved), saved)["rate"],
                Dense("[0.5, -0.25]", kFloat32), 1e-3);

  copy_file(plugin, scratch_ / "again.so");
  ExpectFailure(Run({Format("--plugin={},{}", plugin, scratch_ / "again.so")}),
                {"exist already: sequence_decay"});
}

TEST_P(RunProgram, APluginTakesThePlaceOfABuiltInOperator) {
  const Batch declared = {{"x", Dense("[[1]]")}, {"w", Dense("[[1]]")}, {"b", Dense("[1]")}};
  const std::string script = "p = mul(x, w); q = elementwise_add(p, b); y = clip(q)";
  WriteProgram(Script(script, declared), scratch_ / "own");
  const Outcome outcome =
      Command("run_program",
              {Flag("program", scratch_ / "own"),
               Flag("plugin", BuildFolder() / "lib/libnamesake_plugin.so"),
               "--place=" + ToString(place()), "--feed=-", "--backward=y", "--fetch=y,x@GRAD"},
              R"({"x": [[3]], "w": [[5]], "b": [1]})");
  const std::array expected = {Dense("[[32]]"), Dense("[[10]]")};
  EXPECT_EQ(outcome.out, ToJson({"y", "x@GRAD"}, expected) + "\n") << outcome.err;
}

TEST_P(RunProgram, TrainsTheWordClassifier) {
  const std::string batch =
      R"({"letters": [[97, 98], [98, 97], [99]], "start": [[0], [0], [0]], "end": [[1], [1], [1]], "language": [0, 3, 4]})";
  const Outcome outcome = Run({"--program=examples/word_language/model.pbtxt",
                               "--startup=examples/word_language/startup.pbtxt", "--minimize=loss",
                               "--learning_rate=0.01", "--epochs=30", "--fetch=guess"},
                              batch);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.out, testing::EndsWith(Line("guess", Column("[0, 3, 4]", kInt64))));
}

TEST(Commands, HelpShowsTheFlags) {
  const Outcome help = Command("run_program", {"--help"});
  EXPECT_EQ(help.status, 0);
  ExpectMentions(help.out, {"--minimize", "--keep_going", "\"words\""});
  EXPECT_THAT(help.out, testing::Not(HasSubstr("flagfile")));
}

TEST(InspectProgram, ListsShapesAndLoDLevels) {
  ExpectMentions(Command("inspect_program", {"examples/word_language/model.pbtxt"}).out,
                 {"letters: int64 [-1, 1], lod_level 1", "while(Condition=more), block 1",
                  "shrink_rnn_memory(X=state, RankTable=ranks, I=t) -> h: float32 [-1, 128]",
                  "states: float32 [-1, 128], lod_level 1"});
  ExpectMentions(Command("inspect_program", {"examples/plugin/model.pbtxt"}).out,
                 {"unknown operators\n  sequence_decay", "sequence_decay(X=x, Rate=rate) -> sums"});
  ExpectMentions(Command("inspect_program", {"--operators"}).out,
                 {"sequence_pool: ", "attribute pad_value = 0"});
}

TEST(InspectProgram, DescribesOneOperator) {
  const std::string text = Command("inspect_program", {"--operator=sequence_pool"}).out;
  EXPECT_THAT(text, testing::StartsWith("sequence_pool: "));
  EXPECT_THAT(text,
              testing::EndsWith("attribute pad_value = 0: The result for an empty sequence.\n"));
  ExpectFailure(Command("inspect_program", {"--operator=ltsm"}), {"did you mean 'lstm'?"});
}

TEST(InspectProgram, DrawsAGraphInWhichNamesStayText) {
  ExpectMentions(Command("inspect_program", {"examples/word_language/model.pbtxt", "--graph"}).out,
                 {"subgraph cluster_1", R"(label="letters\nint64 [-1, 1], lod_level 1")"});
  const Scratch scratch;
  ProgramDesc program;
  program.blocks[0].ops.push_back({"new\"op", {{"X", {"a\"]; \\N &lt;\n"}}}, {{"Out", {"é"}}}});
  WriteProgram(program, scratch / "odd");
  ExpectMentions(Command("inspect_program", {scratch / "odd", "--graph"}).out,
                 {R"(op_0_0 [label="new\"op", shape=box, style=filled, fillcolor=tomato])",
                  R"(var_0 [label="a\"]; \\N &amp;lt;\\x0a",)", R"(var_1 [label="é",)",
                  "var_0 -> op_0_0", "op_0_0 -> var_1"});
}

TEST(InspectProgram, ConvertsBetweenBinaryAndText) {
  const Scratch scratch;
  Command("inspect_program", {"examples/word_language/model.pbtxt", Flag("output", scratch / "a")});
  Command("inspect_program", {Flag("program", scratch / "a"), Flag("output", scratch / "b.pbtxt")});
  Command("inspect_program", {scratch / "b.pbtxt", Flag("output", scratch / "c")});
  EXPECT_EQ(ReadFile(scratch / "a"), ReadFile(scratch / "c"));
  ExpectMentions(ReadFile(scratch / "b.pbtxt"),
                 {"parent_idx: 0", "type: BLOCK", "StepScopes", "LOD_RANK_TABLE"});
  ExpectFailure(Command("inspect_program", {scratch.Write("d", "junk")}), {"not a binary program"});
}

TEST(InspectProgram, WritesThePageOfOperatorsThatIsCommitted) {
  const Scratch scratch;
  ASSERT_EQ(Command("inspect_program", {"--operators", Flag("output", scratch / "page.md")}).status,
            0);
  EXPECT_TRUE(ReadFile(scratch / "page.md") == ReadFile("docs/operators.md"))
      << "docs/operators.md is stale; run `make docs`";
}

}  // namespace
}  // namespace lodflow::test
