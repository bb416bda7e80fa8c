// An operator is a struct whose members declare its slots and attributes:
//
//   struct Scale : Operator {
//     using Operator::Operator;
//     InputSlot x = Input("X", "Any tensor.");
//     OutputSlot out = Output("Out", "X times `factor`.");
//     double factor = Attr("factor", 1.0, "The multiplier.");
//
//     void InferShape(Context& ctx) const override { ctx.ShareShape(x, out); }
//     template <class T>
//     void Compute(Context& ctx) const { ... }
//   };
//
// Constructed from an OpDesc, the members check and resolve it, once. Constructed from none, they
// only record themselves, and that record is the operator's schema.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/program.h"
#include "framework/properties.h"

namespace lodflow {

class Context;
class Decomposer;

/// Properties of a slot.
enum SlotFlag : unsigned {
  /// May be absent. The executor also leaves out such an output if nothing reads it.
  kOptional = 1U << 0,
  kList = 1U << 1,
  /// Only the input's shape, type and LoD are read, so its memory may be gone.
  kShapeOnly = 1U << 2,
  /// The input is read on the host, with Context::HostValue.
  kHostValue = 1U << 3,
  kMayBeUnset = 1U << 4,
  /// The input may be unset if it is a gradient, and then counts as zero.
  kUnsetIsZero = 1U << 5,
  /// The output keeps its old value, which the operator may change.
  kUpdated = 1U << 6,
  /// The StepScopes that a block operator records, or that its gradient replays.
  kSteps = 1U << 7,
  /// Lists what a sub-block reads or writes. The block itself is the authority.
  kSummary = 1U << 8,
  /// The input may hold SelectedRows. Any other is given the dense tensor that they stand for.
  kSparse = 1U << 9,
  /// The input may be a scalar with no axes. Any other is given such a scalar in the shape [1].
  kMayBeScalar = 1U << 10,
};

struct Schema {
  struct SlotSpec {
    std::string name;
    std::string doc;
    bool is_output;
    unsigned flags;
    int first;
    int size;
    /// For an output: the input argument whose memory it may take over, or -1.
    int in_place_of = -1;
    /// For an output: the input argument whose next value it is, or -1.
    int state_of = -1;
    /// For an input: the attribute that its values stand in for, and whether that is a list.
    std::string overrides;
    bool overrides_list = false;

    bool Is(unsigned flag) const { return (flags & flag) != 0; }
  };
  struct AttrSpec {
    std::string name;
    std::string doc;
    std::optional<Attribute> fallback;
  };

  const SlotSpec* FindSlot(std::string_view name, bool is_output) const;

  std::vector<SlotSpec> slots;
  std::vector<AttrSpec> attrs;
};

class Operator {
 public:
  /// `desc` is read only during construction.
  explicit Operator(const OpDesc* desc) : desc_(desc) {}
  virtual ~Operator() = default;

  /// States the shape, type and LoD of every output, and checks the inputs. The same code runs when
  /// a program is built, with sizes that may be kUnknown, and before each call of a kernel.
  virtual void InferShape(Context& ctx) const = 0;
  /// For an operator with no kernel: does the work, on the variables themselves.
  virtual void Run(Context& ctx) const { InferShape(ctx); }

  InputSlot Input(std::string_view name, std::string_view doc, unsigned flags = 0);
  OutputSlot Output(std::string_view name, std::string_view doc, unsigned flags = 0);
  /// An optional kHostValue that stands in for an attribute. If its values turn out to be constant,
  /// a pass may move them there.
  InputSlot OverridingInput(std::string_view name, std::string_view doc, std::string_view attribute,
                            bool is_list, unsigned flags = 0);
  /// The next value of `input`, as running statistics are. If that is a parameter, this output is
  /// written back to it, unless the program names another variable.
  OutputSlot StateOutput(std::string_view name, std::string_view doc, InputSlot input,
                         unsigned flags = kOptional);
  /// A StateOutput that may take over the memory of `input`, as an optimizer's do. The kernel must
  /// be right either way, and may neither allocate nor fail.
  OutputSlot InPlaceOutput(std::string_view name, std::string_view doc, InputSlot input,
                           unsigned flags = 0);

  template <class T>
  T Attr(std::string_view name, const T& fallback, std::string_view doc) {
    const Attribute* found = DeclareAttr(name, doc, Attribute(fallback));
    return found != nullptr ? Read<T>(name, *found) : fallback;
  }
  template <class T>
  T RequiredAttr(std::string_view name, std::string_view doc) {
    const Attribute* found = DeclareAttr(name, doc, std::nullopt);
    return found != nullptr ? Read<T>(name, *found) : T();
  }
  /// A string attribute, as its position in `choices`. The first is the default.
  int Choice(std::string_view name, std::initializer_list<std::string_view> choices,
             std::string_view doc);

  struct Argument {
    std::string name;  ///< Empty for kEmptyName.
    int slot;
  };
  const Schema& schema() const { return schema_; }
  const std::vector<Argument>& arguments() const { return arguments_; }
  const Schema::SlotSpec& SlotOf(int argument) const {
    return schema_.slots[arguments_[argument].slot];
  }

  /// Whether the kernel runs on the CPU even in a GPU run.
  virtual bool RunsOnHost() const { return false; }
  /// Whether it advances the model's random state.
  virtual bool IsRandom() const { return false; }
  /// Whether rows of zeros in the first input stay zeros and change no others, as long as the other
  /// inputs are scalars. If that input is sparse, the operator then sees only its stored rows.
  virtual bool KeepsZeroRows() const { return false; }

  // Properties that let the passes move, shard or compile the operator. Each default says that
  // nothing is known, which is always safe. `ctx` holds abstract values for the inputs, as it does
  // for InferShape while a program is built. The outputs are not set.

  /// Whether rows or sequences are independent, and which inputs hold them: `RowWise({x})`.
  virtual Independence Independent(Context& /*ctx*/) const { return {}; }
  /// The axes that it reduces, if it does nothing else.
  virtual std::optional<ReducedAxes> Reduces(Context& /*ctx*/) const { return std::nullopt; }
  /// Whether it does more than set its outputs, as `print` does. Unless it says so, an operator is
  /// taken to have none if it is built in or states its independence.
  virtual std::optional<bool> HasSideEffects() const { return std::nullopt; }
  /// An input of which it reads only a few rows, as of an embedding table. That input's gradient is
  /// SelectedRows if the attribute `is_sparse` is true.
  virtual InputSlot SparseInput() const { return {}; }
  /// The inputs whose elements it rearranges, if each element of its only output is zero or a copy
  /// of one of those. It must then also take int32.
  virtual std::vector<InputSlot> Copies() const { return {}; }
  /// Writes the operator in terms of others (framework/decomposition.h), or else adds nothing.
  virtual void Decompose(Context& /*ctx*/, Decomposer& /*d*/) const {}

 private:
  const Schema::SlotSpec& DeclareSlot(std::string_view name, std::string_view doc, bool is_output,
                                      unsigned flags);
  const Attribute* DeclareAttr(std::string_view name, std::string_view doc,
                               std::optional<Attribute> fallback);
  template <class T>
  static T Read(std::string_view name, const Attribute& attribute) {
    return Within(Format("attribute {}", name), [&] { return attribute.As<T>(); });
  }

  const OpDesc* desc_;
  Schema schema_;
  std::vector<Argument> arguments_;
};

}  // namespace lodflow
