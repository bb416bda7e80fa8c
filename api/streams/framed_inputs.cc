#include "api/streams/framed_inputs.h"

#include <algorithm>

namespace lodflow {

void FramedInputs::TakeNext(bool to_host) {
  const int64_t k = size();
  const VarDesc& var = declared_[k];
  LoDTensor& given = given_.emplace_back(call_.inputs[k]);
  LODFLOW_CHECK(given.dims().is_set(),
                "the call needs the input '{}'; if that is state, name it as such", var.name);
  given.raw_data();
  const bool for_all = given.NumLevels() == 0 && given.numel() == 1 && var.dims.Product() == 1;
  if (!for_all) call_.ExpectOneForEachKey(var, given);
  if (to_host) call_.runner.Bring(given, call_.runner.host());
}

void FramedInputs::Frame(Framing::FirstAxis first_axis) {
  framings_.clear();
  for (size_t k = 0; k < given_.size(); ++k)
    framings_.emplace_back(declared_[k], given_[k], first_axis);
  const auto paced = std::ranges::find(framings_, false, &Framing::IsConstant);
  const auto size_of = [](const Framing& x) { return x.given().numel(); };
  leader_ = (paced != framings_.end() ? paced : std::ranges::max_element(framings_, {}, size_of)) -
            framings_.begin();
  for (int64_t i = 0; i < call_.size(); ++i) {
    const int64_t calls = framings_[leader_].CallsOf(i);
    for (size_t k = 0; k < framings_.size(); ++k) {
      LODFLOW_CHECK(framings_[k].CallsOf(i) == calls || framings_[k].IsConstant(),
                    "for the stream '{}', input '{}' has {} frames and input '{}' has {}",
                    call_.keys[i], declared_[leader_].name, calls, declared_[k].name,
                    framings_[k].CallsOf(i));
    }
    first_calls_[i + 1] = first_calls_[i] + calls;
  }
}

bool FramedInputs::IsOpen(int64_t k) const {
  const Dims& declared = declared_[k].dims;
  return declared[0] == kUnknown &&
         given_[k].dims().rank() + (declared.rank() > 2 ? 1 : 0) >= declared.rank();
}

}  // namespace lodflow
