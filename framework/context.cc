#include "framework/context.h"

#include <algorithm>

#include "framework/alignment.h"
#include "framework/runtime/frame.h"

namespace lodflow {

bool Context::RunsFluids() const { return !building() && frame_->plan().any_lod; }

std::string Context::Name(InputSlot slot) const {
  if (slot.size == 0) return "an absent input";
  return Format("input {} ('{}')", op_.SlotOf(slot.first).name, op_.arguments()[slot.first].name);
}

const VarDesc* Context::Declaration(OutputSlot slot) const {
  if (!Wants(slot) || (building() && declarations_ == nullptr)) return nullptr;
  return building() ? declarations_[slot.first]
                    : &frame_->plan().variables[arguments_[slot.first]].desc;
}

void Context::FailForType(InputSlot slot, std::string_view wanted) const {
  Fail("{} holds {}, not {}", Name(slot), Has(slot) ? Find(slot)->TypeName() : "nothing", wanted);
}

const LoD& Context::LoDOf(InputSlot slot) const {
  const LoD& lod = Input<LoDTensor>(slot).lod();
  if (lod.empty() && lod_may_come_) {
    static const LoD& one_level = *new LoD(LoD::Empty(1));
    return one_level;
  }
  LODFLOW_CHECK(!lod.empty(), "{} has no LoD, so it is not a batch of sequences", Name(slot));
  return lod;
}

void Context::ExpectType(InputSlot slot, DataType dtype) const {
  LODFLOW_CHECK(TypeOf(slot) == dtype, "{} is {}, but must be {}", Name(slot), TypeOf(slot), dtype);
}

void Context::ExpectShape(InputSlot slot, DataType dtype, const Dims& dims) const {
  ExpectType(slot, dtype);
  LODFLOW_CHECK(MayEqual(DimsOf(slot), dims), "{} has the shape {}, but must have {}", Name(slot),
                DimsOf(slot), dims);
}

void Context::ExpectAligned(InputSlot slot, InputSlot like) const {
  if (building() || RunsFluids() || !Has(slot) || !Has(like)) return;
  const auto misalignment =
      Misalignment(Input<LoDTensor>(like).lod(), Input<LoDTensor>(slot).lod());
  if (!misalignment) return;
  // The rows of a gradient are those of its variable, which the forward operator has checked.
  const auto is_gradient = [&](InputSlot input) {
    return ForwardName(op_.arguments()[input.first].name).has_value();
  };
  if (!is_gradient(slot) && !is_gradient(like)) FailToLineUp(Name(like), Name(slot), *misalignment);
}

void Context::ExpectScalar(InputSlot slot) const {
  LODFLOW_CHECK(MayEqual(Input<Tensor>(slot).numel(), 1), "{} must have one element, not {}",
                Name(slot), DimsOf(slot));
}

void Context::ExpectIndex(InputSlot slot) const {
  ExpectScalar(slot);
  LODFLOW_CHECK(!IsFloat(TypeOf(slot)), "{} is {}, but must be an integer", Name(slot),
                TypeOf(slot));
}

void Context::SetShape(OutputSlot slot, DataType dtype, const Dims& dims) const {
  if (Tensor* tensor = Output<Tensor>(slot)) *tensor = Tensor(dtype, dims);
}

void Context::SetLoD(OutputSlot slot, const LoD& lod) const {
  auto* tensor = Output<LoDTensor>(slot);
  if (tensor == nullptr || lod.empty()) return;
  // An abstract value with a LoD has an unknown number of rows.
  if (building()) tensor->Resize(tensor->dims().With(0, kUnknown));
  if (tensor->Fits(lod)) tensor->set_lod(lod);
}

void Context::CopyLoD(InputSlot from, OutputSlot to) const {
  const LoD& lod = Input<LoDTensor>(from).lod();
  SetLoD(to, lod.Upper(lod.NumLevels()));
}

void Context::ShareShapes(InputSlot from, OutputSlot to) const {
  LODFLOW_CHECK(to.size == 0 || to.size == from.size,
                "{} inputs have {} outputs; write {} for an unwanted one", from.size, to.size,
                kEmptyName);
  for (int i = 0; i < to.size; ++i) ShareShape(from[i], to[i]);
}

void Context::Share(const Tensor& source, OutputSlot slot) const {
  Tensor* tensor = Output<Tensor>(slot);
  if (tensor == nullptr) return;
  LODFLOW_CHECK(source.dtype() == tensor->dtype(), "a view cannot change the type");
  *tensor = source.dims() == tensor->dims() ? source : source.Reshape(tensor->dims());
}

bool Context::MayOverwrite(InputSlot slot) const {
  const Buffer& memory = Input<Tensor>(slot).buffer();
  const int variable = arguments_[slot.first];
  return memory.use_count() == 1 && !memory.is_immutable() &&
         std::ranges::count(instruction_->arguments, variable) == 1 &&
         std::ranges::count(instruction_->release, variable) > 0;
}

std::byte* Context::WriteZeroBytes(OutputSlot slot) const {
  std::byte* to = WriteBytes(slot);
  if (to != nullptr) device_->Zero(to, Output<Tensor>(slot)->bytes());
  return to;
}

std::byte* Context::ScratchBytes(int64_t count, int64_t size) const {
  return frame_->Scratch(*device_, Dims{count, size}.Product());
}

Tensor Context::OnHost(InputSlot slot) const {
  Tensor tensor = Input<Tensor>(slot);
  if (!tensor.place().is_host()) frame_->Download(tensor);
  return tensor;
}

PooledVector<int64_t> Context::HostValues(InputSlot slot) const {
  LODFLOW_CHECK(!IsFloat(TypeOf(slot)), "{} is {}, but must be an integer", Name(slot),
                TypeOf(slot));
  const Tensor tensor = OnHost(slot);
  PooledVector<int64_t> values(tensor.numel());
  VisitType(tensor.dtype(), [&]<class U>(U) {
    std::transform(tensor.data<U>(), tensor.data<U>() + tensor.numel(), values.begin(),
                   Convert<int64_t, U>);
  });
  return values;
}

template <class T>
T Context::HostValue(InputSlot slot, int64_t index) const {
  const Tensor* tensor = &Input<Tensor>(slot);
  LODFLOW_CHECK(index < tensor->numel(), "{} has too few elements", Name(slot));
  Tensor downloaded;
  if (!tensor->place().is_host()) tensor = &(downloaded = OnHost(slot));
  T value = {};
  VisitType(tensor->dtype(), [&]<class U>(U) { value = Convert<T>(tensor->data<U>()[index]); });
  return value;
}
template bool Context::HostValue(InputSlot, int64_t) const;
template int64_t Context::HostValue(InputSlot, int64_t) const;
template double Context::HostValue(InputSlot, int64_t) const;

LoDTensor Context::OnDevice(LoDTensor tensor) const {
  frame_->Bring(tensor, *device_);
  return tensor;
}

FaultReporter Context::Faults(const char* format) const {
  return {frame_->FaultOn(*device_), instruction_, format};
}

const Fault* Context::FaultWord() const { return frame_->FaultOn(*device_); }

RandomStream Context::NextRandom() const { return frame_->NextRandom(); }

void Context::RunBlock(StepScopes& steps) const { frame_->Record(instruction_->block, steps); }

void Context::ReplayBlock(StepScopes& steps) const { frame_->Replay(instruction_->block, steps); }

bool Context::BlockWrites(InputSlot slot) const {
  return frame_->plan().blocks[instruction_->block].writes[arguments_[slot.first]];
}

}  // namespace lodflow
