#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "framework/operator.h"
#include "framework/variable.h"
#include "platform/device_context.h"
#include "platform/fault.h"
#include "platform/random.h"

namespace lodflow {

class Frame;
struct Instruction;

/// What an operator sees: its variables, by slot, and in a run the device.
///
/// While a program is built, variables hold abstract values: tensors with no memory, sizes that may
/// be kUnknown, and an empty LoD of the right depth. Setting an unwanted output does nothing.
class Context {
 public:
  /// `arguments` gives a position in `variables`, or -1, for each of the operator's arguments.
  Context(const Operator& op, const int* arguments, Variable* variables)
      : op_(op), arguments_(arguments), variables_(variables) {}

  bool building() const { return frame_ == nullptr; }
  /// Whether this is a run of a program that Fluid wrote, which keeps Fluid's meaning.
  bool RunsFluids() const;

  // Variables.

  /// Null for an absent input or an unwanted output.
  template <bool kIsOutput>
  Variable* Find(SlotHandle<kIsOutput> slot) const {
    return slot.size > 0 && arguments_[slot.first] >= 0 ? variables_ + arguments_[slot.first]
                                                        : nullptr;
  }
  bool Has(InputSlot slot) const { return Find(slot) != nullptr && Find(slot)->IsSet(); }
  bool Wants(OutputSlot slot) const { return Find(slot) != nullptr; }

  template <class T>
  const T& Input(InputSlot slot) const {
    const Variable* variable = Find(slot);
    if (variable == nullptr || !variable->Holds<T>()) FailForType(slot, Variable::NameOf<T>());
    return variable->Get<T>();
  }
  /// Null if unwanted.
  template <class T>
  T* Output(OutputSlot slot) const {
    return Wants(slot) ? Find(slot)->GetMutable<T>() : nullptr;
  }

  /// All of a list slot, with null for each unset input or unwanted output.
  template <class T>
  PooledVector<const T*> MultiInput(InputSlot slot) const {
    PooledVector<const T*> all(slot.size);
    for (int i = 0; i < slot.size; ++i) all[i] = Has(slot[i]) ? &Input<T>(slot[i]) : nullptr;
    return all;
  }
  template <class T>
  PooledVector<T*> MultiOutput(OutputSlot slot) const {
    PooledVector<T*> all(slot.size);
    for (int i = 0; i < slot.size; ++i) all[i] = Output<T>(slot[i]);
    return all;
  }

  /// What the program declares of an output; null if it is unwanted, or outside a program.
  const VarDesc* Declaration(OutputSlot slot) const;

  /// "input X ('words')", for messages.
  std::string Name(InputSlot slot) const;

  // Shapes.

  const Dims& DimsOf(InputSlot slot) const { return Input<Tensor>(slot).dims(); }
  DataType TypeOf(InputSlot slot) const { return Input<Tensor>(slot).dtype(); }
  /// The LoD of an input that must have one.
  const LoD& LoDOf(InputSlot slot) const;
  /// `size`, if it is a count that only a run can know.
  int64_t AtRunTime(int64_t size) const { return building() ? kUnknown : size; }

  void ExpectType(InputSlot slot, DataType dtype) const;
  void ExpectShape(InputSlot slot, DataType dtype, const Dims& dims) const;
  void ExpectSameShape(InputSlot slot, InputSlot like) const {
    ExpectShape(slot, TypeOf(like), DimsOf(like));
  }
  /// For inputs whose rows are paired: if both have a LoD, their sequences must line up. Fluid
  /// pairs rows whatever the LoDs say, so its programs pass.
  void ExpectAligned(InputSlot slot, InputSlot like) const;
  void ExpectScalar(InputSlot slot) const;
  /// One integer.
  void ExpectIndex(InputSlot slot) const;

  void SetShape(OutputSlot slot, DataType dtype, const Dims& dims) const;
  /// The output gets the input's dims and type.
  void ShareDim(InputSlot from, OutputSlot to) const { SetShape(to, TypeOf(from), DimsOf(from)); }
  /// After the dims are set, the output gets this LoD, unless it does not fit the rows.
  void SetLoD(OutputSlot slot, const LoD& lod) const;
  /// The output refers to the input's offsets.
  void ShareLoD(InputSlot from, OutputSlot to) const { SetLoD(to, Input<LoDTensor>(from).lod()); }
  /// The output gets offsets of its own, equal to the input's.
  void CopyLoD(InputSlot from, OutputSlot to) const;
  /// ShareDim and ShareLoD.
  void ShareShape(InputSlot from, OutputSlot to) const {
    ShareDim(from, to);
    ShareLoD(from, to);
  }
  /// The same with other dims, for an output that has the input's rows.
  void ShareShape(InputSlot from, OutputSlot to, const Dims& dims) const {
    SetShape(to, TypeOf(from), dims);
    ShareLoD(from, to);
  }

  /// The same for each of a list. `to` may be absent.
  void ShareShapes(InputSlot from, OutputSlot to) const;

  // Data. Only in a run.

  DeviceContext& device() const { return *device_; }
  Place place() const { return device_->place(); }

  template <class T>
  const T* Read(InputSlot slot) const {
    ExpectType(slot, kTypeOf<T>);
    return Input<Tensor>(slot).data<T>();
  }
  /// Null if the input is absent.
  template <class T>
  const T* ReadIfAny(InputSlot slot) const {
    return Has(slot) ? Read<T>(slot) : nullptr;
  }
  /// Memory for an output, in the shape that InferShape gave it. Null if it is unwanted.
  template <class T>
  T* Write(OutputSlot slot) const {
    return WriteBytes(slot) ? const_cast<T*>(Output<Tensor>(slot)->template data<T>()) : nullptr;
  }
  const std::byte* ReadBytes(InputSlot slot) const { return Input<Tensor>(slot).raw_data(); }
  std::byte* WriteBytes(OutputSlot slot) const {
    return Wants(slot) ? Output<Tensor>(slot)->Allocate(device_->allocator()) : nullptr;
  }
  /// The same, filled with zeros.
  template <class T>
  T* WriteZeros(OutputSlot slot) const {
    WriteZeroBytes(slot);
    return Write<T>(slot);
  }
  std::byte* WriteZeroBytes(OutputSlot slot) const;
  /// Makes the output a view of `source`, in the shape that InferShape gave it.
  void Share(const Tensor& source, OutputSlot slot) const;

  /// Whether this is the last use of an input's memory, which the kernel may then write.
  bool MayOverwrite(InputSlot slot) const;

  /// Memory on the device, which lasts until the kernel returns.
  template <class T>
  T* Scratch(int64_t count) const {
    return reinterpret_cast<T*>(ScratchBytes(count, sizeof(T)));
  }
  /// For a result of `count` elements that the kernel needs even if nobody else does.
  template <class T>
  T* WriteOrScratch(OutputSlot slot, int64_t count) const {
    return Wants(slot) ? Write<T>(slot) : Scratch<T>(count);
  }
  /// A copy of a host list, in Scratch memory.
  template <class List, class T = typename List::value_type>
  const T* Upload(const List& list) const {
    T* copy = Scratch<T>(std::ssize(list));
    if (list.empty()) return copy;
    device_->Copy(copy, place(), list.data(), Place::Cpu(), std::ssize(list) * sizeof(T));
    return copy;
  }

  /// All elements of an integer input. If it is on a GPU, this waits for it.
  PooledVector<int64_t> HostValues(InputSlot slot) const;
  /// One element of an input as bool, int64_t or double. If it is on a GPU, this waits for it.
  template <class T>
  T HostValue(InputSlot slot, int64_t index = 0) const;
  /// A view of `tensor` on this operator's device, to which it is copied if need be.
  LoDTensor OnDevice(LoDTensor tensor) const;

  /// For a kernel to report a bad value. `format` must be a literal; see Fault.
  FaultReporter Faults(const char* format) const;
  /// For a kernel that must do nothing once one has been reported.
  const Fault* FaultWord() const;
  /// Random numbers that no other operator or run gets.
  RandomStream NextRandom() const;

  // Sub-blocks.

  /// Runs the sub-block once, and adds to `steps` what its gradient will need.
  void RunBlock(StepScopes& steps) const;
  /// Runs the sub-block, a gradient block, for each of the steps, last first.
  void ReplayBlock(StepScopes& steps) const;
  bool BlockWrites(InputSlot slot) const;

 private:
  friend class Frame;
  friend class ShapeInference;
  std::byte* ScratchBytes(int64_t count, int64_t size) const;
  Tensor OnHost(InputSlot slot) const;
  [[noreturn]] void FailForType(InputSlot slot, std::string_view wanted) const;

  const Operator& op_;
  const int* arguments_;
  Variable* variables_;
  Frame* frame_ = nullptr;
  const Instruction* instruction_ = nullptr;
  DeviceContext* device_ = nullptr;
  // While a program is built.
  const VarDesc* const* declarations_ = nullptr;
  bool lod_may_come_ = false;
};

}  // namespace lodflow
