#include <gflags/gflags.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <iostream>

#include "api/model.h"
#include "compiler/passes/pruning.h"
#include "framework/analysis/blocks.h"
#include "framework/analysis/state.h"
#include "framework/autodiff/backward.h"
#include "framework/io/file_kinds.h"
#include "framework/io/model_files.h"
#include "framework/io/program_io.h"
#include "framework/io/writing.h"
#include "framework/registry.h"
#include "onnx/export/export.h"
#include "onnx/reader.h"
#include "platform/support/home.h"
#include "tools/common/command_line.h"
#include "tools/run_program/feed_reader.h"
#include "tools/run_program/profile.h"
#include "tools/run_program/progress.h"
#include "tools/run_program/result_writer.h"
#include "tools/run_program/streaming.h"

DEFINE_string(
    program, "",
    "A binary program, a text program (.pbtxt), a .pdmodel, an ONNX file or a model's folder. "
    "Parameters beside it are loaded.");
DEFINE_string(params, "",
              "A folder or combined file of parameters, in place of those beside the program.");
DEFINE_string(startup, "", "A program to run once first. Stored parameters replace what it sets.");
DEFINE_string(
    feed, "",
    "A .json or .npz file (one batch), a .jsonl file (a batch per line), or - for JSON Lines on "
    "standard input. Without it, the program runs once with no inputs.");
DEFINE_string(fetch, "", "The variables to print, as a,b. Default: the program's own fetches.");
DEFINE_string(output, "", "A .jsonl or .npz file for the results. Default: standard output.");
DEFINE_bool(keep_going, false,
            "Give a bad batch the line {\"error\": ...}, and go on. The exit status is still 1.");
DEFINE_string(backward, "",
              "Compute each x@GRAD in --fetch as the gradient of the sum of this variable.");
DEFINE_string(minimize, "", "Train on the sum of this variable.");
DEFINE_string(optimizer, "adam", "adam (default), adamw, sgd, momentum, adagrad or lazy_adam.");
DEFINE_double(learning_rate, 0.001, "The optimizer's step size. Default: 0.001.");
DEFINE_int32(epochs, 1, "Passes over the feed, in its order. Default: 1.");
DEFINE_int64(seed, 0, "Seeds the random operators. Default: 0.");
DEFINE_string(save, "",
              "A folder, or NAME.pdmodel, for the forward program and its parameters. NAME.onnx "
              "exports what the fetches need as ONNX.");
DEFINE_string(checkpoint, "",
              "A folder for the whole state of training, saved after each epoch. If it has one, "
              "training resumes from there, and inference uses its parameters.");
DEFINE_string(place, "cpu", "cpu (default), cuda or cuda:N.");
DEFINE_int32(threads, 0, "Threads for work on the CPU. Default: one for each core.");
DEFINE_string(precision, "float32",
              "What the operands of float32 GEMMs may be rounded to: float32, tf32, float16, "
              "bfloat16 or int8.");
DEFINE_bool(tf32, false, "Short for --precision=tf32.");
DEFINE_bool(optimize, true, "--optimize=false selects the plain path.");
DEFINE_int32(repeat, 0,
             "Run all batches this many more times, without output, and end standard error with "
             "the median time of a batch. Not with --minimize.");
DEFINE_string(plugin, "", "Shared libraries of custom operators, as a.so,b.so.");
DEFINE_string(profile, "",
              "Write a Chrome trace to this file, and the costliest operators to standard error.");
DEFINE_bool(distributed, false,
            "Train together with the other processes that mpirun or srun has started. Each takes a "
            "share of every batch, and rank 0 reports and saves.");
DEFINE_bool(
    streams, false,
    "Take each line of the feed as the next chunk of the live stream that its \"key\" names. "
    "With \"close\": true, it is the last.");
DEFINE_string(state, "",
              "With --streams, the state of an ONNX model, as OUTPUT:INPUT,OUTPUT:INPUT.");
DEFINE_string(initial, "",
              "With --state, a .json or .npz file with its first values. Default: zeros.");
DEFINE_int32(window, 0, "With --streams, how many keys causal attention sees. Default: all.");
DEFINE_int64(max_streams, 100000, "With --streams, how many may be open at once. Default: 100000.");
DEFINE_bool(check_nan, false, "Fail at the first operator that produces a NaN, and name it.");

namespace lodflow {
namespace {

constexpr std::string_view kUsage = R"(Runs or trains a program on batches of sequences.

  run_program --program=MODEL --feed=batches.jsonl
  run_program --program=net.pbtxt --startup=init.pbtxt --feed=train.jsonl --minimize=loss --save=MODEL
  run_program --program=MODEL --streams --feed=-
  run_program --program=MODEL --feed=batch.json --backward=loss --fetch=loss,w@GRAD

A batch is a JSON object from variable name to tensor. A tensor is written either way:

  {"words": [[75, 64, 66], [], [4851, 2493]]}
  {"words": {"dtype": "int64", "shape": [5, 1], "lod": [[0, 3, 3, 5]], "data": [75, 64, 66, 4851, 2493]}}

Each batch gives one line of results, in the second form.
)";

void CheckFlags(const Names& arguments) {
  LODFLOW_CHECK(arguments.empty(),
                "unexpected argument '{}'; every value belongs to a flag, as in --program=PATH",
                arguments[0]);
  LODFLOW_CHECK(!FLAGS_program.empty(), "--program is missing; see --help");
  LODFLOW_CHECK(FLAGS_epochs >= 1, "--epochs must be at least 1");
  LODFLOW_CHECK(FLAGS_repeat >= 0, "--repeat must not be negative");
  LODFLOW_CHECK(FLAGS_repeat == 0 || FLAGS_minimize.empty(), "--repeat cannot go with --minimize");
  LODFLOW_CHECK(
      FLAGS_backward.empty() || FLAGS_minimize.empty() || FLAGS_backward == FLAGS_minimize,
      "--backward and --minimize name different variables");
  for (const char* flag : {"optimizer", "learning_rate"}) {
    LODFLOW_CHECK(!WasGiven(flag) || !FLAGS_minimize.empty(), "--{} needs --minimize", flag);
  }
  // That is what an unset shell variable gives, and hours of training would be lost.
  LODFLOW_CHECK(!WasGiven("save") || !FLAGS_save.empty(), "--save names no folder");
  LODFLOW_CHECK(!WasGiven("checkpoint") || !FLAGS_checkpoint.empty(),
                "--checkpoint names no folder");
  LODFLOW_CHECK(!FLAGS_distributed || !FLAGS_minimize.empty(), "--distributed needs --minimize");
  LODFLOW_CHECK(!FLAGS_distributed || !FLAGS_keep_going,
                "--keep_going cannot go with --distributed: a bad batch ends all ranks");
  LODFLOW_CHECK(!FLAGS_keep_going || !HasExtension(FLAGS_output, ".npz"),
                "--keep_going needs JSON Lines as output: an .npz cannot show a bad batch");
  for (const char* flag : {"state", "initial", "window", "max_streams"})
    LODFLOW_CHECK(!WasGiven(flag) || FLAGS_streams, "--{} needs --streams", flag);
  LODFLOW_CHECK(!WasGiven("window") || FLAGS_window > 0, "--window must be at least 1");
  for (const char* flag : {"minimize", "backward", "epochs", "repeat", "save", "profile"})
    LODFLOW_CHECK(!WasGiven(flag) || !FLAGS_streams, "--{} cannot go with --streams", flag);
  LODFLOW_CHECK(!FLAGS_streams || !(FLAGS_feed.empty() || HasExtension(FLAGS_feed, ".npz") ||
                                    HasExtension(FLAGS_output, ".npz")),
                "--streams needs JSON Lines as its --feed, and writes JSON Lines");
  CheckExtension(FLAGS_output, "results", {".json", ".jsonl", ".npz"});
  CheckExtension(FLAGS_profile, "a trace", {".json"});
}

// A shell leaves the ~ of --flag=~/file alone.
void ExpandPaths() {
  for (std::string* path :
       {&FLAGS_program, &FLAGS_params, &FLAGS_startup, &FLAGS_feed, &FLAGS_initial, &FLAGS_output,
        &FLAGS_save, &FLAGS_checkpoint, &FLAGS_profile}) {
    *path = ExpandHome(*path);
  }
}

// Runs are profiled from when `profile` is set.
Model OpenModel(std::optional<Profile>& profile) {
  for (const std::string& plugin : SplitList(FLAGS_plugin)) LoadPlugin(ExpandHome(plugin));
  const Path file = FindProgram(FLAGS_program);
  Options options = {Place::Parse(FLAGS_place), FLAGS_threads, FLAGS_tf32, FLAGS_optimize,
                     static_cast<uint64_t>(FLAGS_seed)};
  options.SetPrecision(FLAGS_precision);
  options.check_nan = FLAGS_check_nan;
  options.distributed = FLAGS_distributed;
  if (!FLAGS_profile.empty()) {
    options.profile = [&profile](std::span<const OperatorTime> times) {
      if (profile) profile->Add(times);
    };
  }
  if (onnx::IsOnnxFile(file)) {
    LODFLOW_CHECK(FLAGS_startup.empty(), "--startup does not go with an ONNX model");
    Model imported = Model::Load(file, options);
    if (!FLAGS_params.empty()) imported.LoadParameters(FLAGS_params);
    return imported;
  }
  std::optional<Model> model;
  Batch stored;
  ReadOneSave(file, [&] {
    model.emplace(ReadProgram(file), options);
    if (FLAGS_params.empty()) stored = ReadParametersBeside(model->program(), file);
  });
  if (!FLAGS_startup.empty()) {
    // First values must not pass for those of a file that has been lost.
    if (FLAGS_params.empty() && (IsSavedProgram(file) || !stored.empty()))
      WarnOfUnset(model->program(), stored, FLAGS_program);
    model->RunStartup(ReadProgram(FindProgram(FLAGS_startup)));
  }
  FLAGS_params.empty() ? model->SetParameters(stored) : void(model->LoadParameters(FLAGS_params));
  return *model;
}

Path CheckpointFile() { return Path(FLAGS_checkpoint) / "checkpoint"; }

bool Trains(const ProgramDesc& program) {
  return !FLAGS_minimize.empty() || (FLAGS_backward.empty() && HasBackward(program));
}

// Returns the number of epochs that are done.
int Resume(Model& model) {
  if (FLAGS_checkpoint.empty()) return 0;
  const bool trains = Trains(model.program());
  if (!exists(CheckpointFile())) {
    LODFLOW_CHECK(trains, "there is no {}, and only training writes one; use --minimize",
                  CheckpointFile());
    return 0;
  }
  const std::string position = model.LoadCheckpoint(CheckpointFile());
  if (!trains) return 0;
  int epochs = 0;
  std::from_chars(position.data(), position.data() + position.size(), epochs);
  LODFLOW_CHECK(epochs > 0 && position == std::to_string(epochs),
                "{} is not run_program's: its position is no number of epochs", CheckpointFile());
  if (model.rank() == 0)
    std::cerr << Format("resuming after epoch {}, from {}\n", epochs, CheckpointFile());
  return epochs;
}

bool SavesOnnx() { return HasExtension(FLAGS_save, ".onnx"); }

void CheckExportIsPossible(const Model& model) {
  CheckCanBeReplaced(FLAGS_save);
  LODFLOW_CHECK(!FLAGS_fetch.empty() || !model.program().Fetches().empty(),
                "the program has no fetch operators; say what to export with --fetch");
  Within("cannot export", [&] {
    const Names fetches = model.Run(SplitList(FLAGS_fetch)).fetches();
    onnx::Export(InferenceProgram(model.program(), {}, fetches), model.Parameters());
  });
}

// Hours of training must not end at a model that cannot be written.
void CheckWritingIsPossible(const Model& model) {
  const ProgramDesc& program = model.program();
  if (SavesOnnx()) {
    CheckExportIsPossible(model);
  } else if (!FLAGS_save.empty()) {
    CheckModelCanBeWritten(program, FLAGS_save, LayoutFor(FLAGS_save));
  }
  if (!FLAGS_checkpoint.empty() && Trains(program)) CheckCanBeReplaced(CheckpointFile());
}

// Every file that this run reads or saves, whether or not it exists yet.
std::set<Path> FilesInUse(const ProgramDesc& program) {
  std::set<Path> files = FilesOfModel(program, FindProgram(FLAGS_program));
  files.insert({FLAGS_feed == "-" ? "/dev/stdin" : FLAGS_feed, FLAGS_params});
  if (!FLAGS_startup.empty()) files.insert(FindProgram(FLAGS_startup));
  if (!FLAGS_checkpoint.empty()) files.insert(CheckpointFile());
  if (SavesOnnx()) files.insert(FLAGS_save);
  for (const Path model : {FLAGS_params, FLAGS_save}) {
    if (model.empty()) continue;
    files.merge(FilesOfModel(program, IsSavedProgram(model) ? model : model / kModelFile));
  }
  return files;
}

void CheckResultsOverwriteNothing(const ProgramDesc& program) {
  std::set<Path> taken = FilesInUse(program);
  for (const auto& [flag, path] : {std::pair("output", FLAGS_output), {"profile", FLAGS_profile}}) {
    if (path.empty()) continue;
    if (const Path model = FindProgram(FLAGS_program);
        exists(Path(path)) && onnx::IsOnnxFile(model))
      taken.merge(onnx::ExternalDataOf(model));
    for (const Path& file : taken) {
      LODFLOW_CHECK(!AreOneFile(path, file), "--{} would overwrite {}", flag, file);
    }
    CheckIsNoPartOfAModel(path);
    taken.insert(path);
  }
}

void Save(const Model& model) {
  if (SavesOnnx()) return model.Export(FLAGS_save, {}, SplitList(FLAGS_fetch));
  model.Save(FLAGS_save, LayoutFor(FLAGS_save));
}

bool WritesParameter(const ProgramDesc& program) {
  const NameSet writes = AccessOfBlock(program, 0).writes;
  return std::ranges::any_of(program.Parameters(),
                             [&](const VarDesc& var) { return writes.contains(var.name); });
}

double Sum(const LoDTensor& tensor) {
  double sum = 0;
  VisitType(tensor.dtype(), [&]<class T>(T) {
    for (int64_t i = 0; i < tensor.numel(); ++i) sum += Convert<double>(tensor.data<T>()[i]);
  });
  return sum;
}

bool IsFinite(const Batch& batch) {
  return std::ranges::all_of(batch,
                             [](const auto& feed) { return std::isfinite(Sum(feed.second)); });
}

class Runner {
 public:
  Runner(const Model& model, int epochs_done)
      : model_(model),
        first_epoch_(epochs_done),
        printed_(Printed(model)),
        function_(MakeFunction()),
        feed_(model.rank() == 0 ? FLAGS_feed : "", FLAGS_epochs > 1),
        progress_(FLAGS_minimize, epochs_done, FLAGS_epochs) {
    if (model.rank() == 0 && epochs_done < FLAGS_epochs)
      output_.emplace(FLAGS_output, printed_, /*append=*/epochs_done > 0);
  }

  // Returns whether every batch was good.
  bool RunEpochs() {
    bool all_good = true;
    for (int epoch = first_epoch_; epoch < FLAGS_epochs; ++epoch) {
      feed_.StartPass();
      int64_t batches = 0;
      int64_t good = 0;
      for (; const auto text = NextBatch(); ++batches) good += RunBatch(*text, epoch) ? 1 : 0;
      all_good &= good == batches;
      LODFLOW_CHECK(good > 0 || batches == 0 || (FLAGS_save.empty() && FLAGS_checkpoint.empty()),
                    "every batch of epoch {} failed, so nothing more is saved", epoch + 1);
      LODFLOW_CHECK(batches > 0 || FLAGS_minimize.empty(), "{} has no batches to train on",
                    FLAGS_feed);
      if (batches == 0 && epoch == first_epoch_)
        Warn(Format("--feed={} has no batches", FLAGS_feed));
      progress_.EndEpoch();
      if (!FLAGS_checkpoint.empty() && Trains(model_.program()))
        model_.SaveCheckpoint(CheckpointFile(), std::to_string(epoch + 1));
    }
    return all_good;
  }

  void FinishOutput() {
    if (output_) output_->Finish();
  }

  double MedianOfRepeats() {
    LODFLOW_CHECK(!to_repeat_.empty(), "--repeat has no good batch to time");
    std::vector<double> times;
    times.reserve(to_repeat_.size() * FLAGS_repeat);
    for (int pass = 0; pass < FLAGS_repeat; ++pass) {
      for (const Batch& batch : to_repeat_) {
        const auto start = std::chrono::steady_clock::now();
        function_.Run(batch, results_);
        const std::chrono::duration<double, std::micro> time =
            std::chrono::steady_clock::now() - start;
        times.push_back(time.count());
      }
    }
    std::ranges::sort(times);
    return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  }

 private:
  static Names Printed(const Model& model) {
    Names names;
    for (const std::string& name :
         FLAGS_fetch.empty() ? model.program().Fetches() : SplitList(FLAGS_fetch)) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
    return names;
  }

  Function MakeFunction() const {
    if (FLAGS_minimize.empty()) {
      return FLAGS_backward.empty() ? model_.Predict(printed_)
                                    : model_.Differentiate(FLAGS_backward, printed_);
    }
    Names fetches = printed_;
    fetches.push_back(FLAGS_minimize);  // For the progress report.
    return model_.Minimize(FLAGS_minimize, {FLAGS_optimizer, FLAGS_learning_rate}, fetches);
  }

  // Only rank 0 reads the feed, since a launcher may give standard input to no other.
  std::optional<FeedReader::Text> NextBatch() {
    if (model_.num_ranks() == 1) return feed_.Next();
    return FromRankZero(model_.rank() == 0 ? feed_.Next() : std::nullopt);
  }

  bool RunBatch(const FeedReader::Text& text, int epoch) {
    Batch batch;
    try {
      WithinMemory(text.where, [&] {
        batch = text.Parse(model_.program().blocks[0]);
        function_.Run(batch, results_);
        if (FLAGS_repeat > 0 && epoch == first_epoch_) to_repeat_.push_back(std::move(batch));
      });
    } catch (const Error& error) {
      const std::string message = error.what();
      // It is then the model that is bad, and not the batch.
      const bool diverged = message.find(kNotFinite) != std::string::npos && IsFinite(batch);
      if (!FLAGS_keep_going || diverged) throw;
      std::cerr << "run_program: " << message << '\n';
      if (output_) output_->AddError(message);
      return false;
    }
    if (!FLAGS_minimize.empty()) ReportLoss(text.where);
    if (output_) output_->Add(results_);
    return true;
  }

  // The loss overflows some steps before its gradient does.
  void ReportLoss(const std::string& where) {
    const Names& fetches = function_.fetches();
    const double loss = Sum(results_[std::ranges::find(fetches, FLAGS_minimize) - fetches.begin()]);
    LODFLOW_CHECK(std::isfinite(loss),
                  "{}: the loss is {}, so training has diverged; lower the "
                  "learning rate",
                  where, loss);
    if (model_.rank() == 0) progress_.Add(loss);
  }

  const Model& model_;
  const int first_epoch_;
  const Names printed_;
  const Function function_;
  FeedReader feed_;
  Progress progress_;
  std::optional<ResultWriter> output_;
  std::vector<LoDTensor> results_;
  std::vector<Batch> to_repeat_;
};

int Stream(const Model& model) {
  const ProgramDesc& program = model.program();
  const Batch initial = Within("--initial", [&] {
    const std::optional<FeedReader::Text> text = FeedReader(FLAGS_initial, false).Next();
    return text ? text->Parse(program.blocks[0]) : Batch();
  });
  const Streams streams(model, {.fetches = SplitList(FLAGS_fetch),
                                .state = ParseStateFlag(FLAGS_state, program),
                                .initial = initial,
                                .window = FLAGS_window,
                                .max_streams = FLAGS_max_streams});
  FeedReader feed(FLAGS_feed, /*several_passes=*/false);
  ResultWriter output(FLAGS_output, streams.fetches(), /*append=*/false);
  const bool all_good = ServeStreams(streams, program.blocks[0], feed, output, FLAGS_keep_going);
  output.Finish();
  return all_good ? 0 : 1;
}

int Main(const Names& arguments) {
  CheckFlags(arguments);
  ExpandPaths();
  std::optional<Profile> profile;
  Model model = OpenModel(profile);
  const int epochs_done = Resume(model);
  const ProgramDesc& program = model.program();
  CheckResultsOverwriteNothing(program);
  if (FLAGS_streams) return Stream(model);
  if (model.rank() == 0) CheckWritingIsPossible(model);

  // With nothing to feed, fetch or train, --save just converts a model that has inputs. For ONNX,
  // --fetch only names the outputs.
  const bool asked = (!FLAGS_fetch.empty() && !SavesOnnx()) || !FLAGS_minimize.empty();
  if (!asked && FLAGS_feed.empty() && !FLAGS_save.empty() && !InputsOf(program).empty()) {
    Save(model);
    return 0;
  }
  LODFLOW_CHECK(
      asked || !FLAGS_save.empty() || !program.Fetches().empty() || WritesParameter(program),
      "the program has no fetch operators; say what to print with --fetch");

  Runner runner(model, epochs_done);
  if (!FLAGS_profile.empty() && model.rank() == 0) profile.emplace(FLAGS_profile);
  const bool all_good = runner.RunEpochs();
  if (!FLAGS_save.empty()) Save(model);
  runner.FinishOutput();
  const double median = FLAGS_repeat > 0 ? runner.MedianOfRepeats() : 0;
  if (profile) std::cerr << profile->Finish();
  if (FLAGS_repeat > 0) std::cerr << Format("{{\"median_us\": {:.3f}}}\n", median);
  return all_good ? 0 : 1;
}

}  // namespace
}  // namespace lodflow

int main(int argc, char** argv) {
  return lodflow::RunCommand(argc, argv, lodflow::kUsage, __FILE__, lodflow::Main);
}
