#include "framework/io/program_proto.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "framework/io/fluid_types.h"
#include "framework/paddle2.h"
#include "proto/program.pb.h"

namespace lodflow {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Reflection;
using Kind = VarDesc::Kind;

// The field of Attr that holds each Attribute::Type's value.
constexpr std::array kValueFields = {3,  4,  5,  6,  7,  8,  10, 11, 12,
                                     13, 14, 15, 16, 17, 18, 19, 20, 21};

const FieldDescriptor* ValueField(Attribute::Type type) {
  return proto::Attr::descriptor()->FindFieldByNumber(kValueFields.at(static_cast<size_t>(type)));
}

Attribute::Type TypeOf(const proto::Attr& message) {
  std::optional<Attribute::Type> filled;
  for (size_t i = 0; i < kValueFields.size(); ++i) {
    const auto type = static_cast<Attribute::Type>(i);
    const FieldDescriptor* field = ValueField(type);
    const Reflection& reflection = *proto::Attr::GetReflection();
    if (field->is_repeated() ? reflection.FieldSize(message, field) == 0
                             : !reflection.HasField(message, field)) {
      continue;
    }
    if (message.has_type() && static_cast<size_t>(message.type()) == i) return type;
    LODFLOW_CHECK(!filled, "it has both `{}` and `{}`", ValueField(*filled)->name(), field->name());
    filled = type;
  }
  if (!message.has_type()) return filled.value_or(Attribute::Type::kInts);
  const auto stated = static_cast<Attribute::Type>(message.type());
  LODFLOW_CHECK(!filled, "the value of a {} belongs in `{}`, not `{}`",
                proto::AttrType_Name(message.type()), ValueField(stated)->name(),
                ValueField(*filled)->name());
  return stated;
}

// Integers stay exact, unless there are real numbers among them.
void ReadScalars(const proto::Attr& message, Attribute& attribute) {
  std::vector<proto::Scalar> scalars(message.scalars().begin(), message.scalars().end());
  if (!attribute.IsList()) scalars = {message.scalar()};
  for (const proto::Scalar& scalar : scalars) {
    const bool boolean = scalar.type() == proto::Scalar::BOOLEAN;
    const bool whole = boolean || scalar.type() == proto::Scalar::LONG;
    if (whole) attribute.integers.push_back(boolean ? int64_t{scalar.b()} : scalar.i());
    attribute.reals.push_back(whole ? static_cast<double>(attribute.integers.back()) : scalar.r());
  }
  attribute.integers.size() == scalars.size() ? attribute.reals.clear()
                                              : attribute.integers.clear();
  proto::Attr typed = message;
  typed.set_type(static_cast<proto::AttrType>(attribute.type));
  attribute.stored = typed.SerializeAsString();
}

// Fluid has only float32 attributes. The digits that those lose go into the field for float64 too,
// which Fluid passes over.
bool RoundsTo(double exact, double rounded) { return static_cast<float>(exact) == rounded; }

void ReadExactReals(const proto::Attr& message, Attribute& attribute) {
  Attribute exact = attribute;
  if (attribute.type == Attribute::Type::kFloat && message.has_float64()) exact = message.float64();
  if (attribute.type == Attribute::Type::kFloats && message.float64s_size() > 0) {
    exact = std::vector<double>(message.float64s().begin(), message.float64s().end());
  }
  const auto agree = [](double a, double b) { return std::isnan(a) || RoundsTo(a, b); };
  if (std::ranges::equal(exact.reals, attribute.reals, agree)) attribute = exact;
}

void WriteExactReals(const Attribute& attribute, proto::Attr& message) {
  const std::vector<double>& reals = attribute.reals;
  if (std::ranges::all_of(reals, [](double x) { return std::isnan(x) || RoundsTo(x, x); })) return;
  if (attribute.type == Attribute::Type::kFloat) message.set_float64(reals[0]);
  if (attribute.type == Attribute::Type::kFloats) {
    message.mutable_float64s()->Assign(reals.begin(), reals.end());
  }
}

Attribute Read(const proto::Attr& message) {
  Attribute attribute;
  attribute.type = TypeOf(message);
  const FieldDescriptor* field = ValueField(attribute.type);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    ReadScalars(message, attribute);
    return attribute;
  }
  const Reflection& reflection = *proto::Attr::GetReflection();
  const bool list = field->is_repeated();
  for (int i = 0; i < (list ? reflection.FieldSize(message, field) : 1); ++i) {
#define LODFLOW_VALUE(Type) \
  (list ? reflection.GetRepeated##Type(message, field, i) : reflection.Get##Type(message, field))
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_BOOL:
        attribute.integers.push_back(LODFLOW_VALUE(Bool) ? 1 : 0);
        break;
      case FieldDescriptor::CPPTYPE_INT32:
        attribute.integers.push_back(LODFLOW_VALUE(Int32));
        break;
      case FieldDescriptor::CPPTYPE_INT64:
        attribute.integers.push_back(LODFLOW_VALUE(Int64));
        break;
      case FieldDescriptor::CPPTYPE_FLOAT:
        attribute.reals.push_back(LODFLOW_VALUE(Float));
        break;
      case FieldDescriptor::CPPTYPE_DOUBLE:
        attribute.reals.push_back(LODFLOW_VALUE(Double));
        break;
      default:
        attribute.strings.push_back(LODFLOW_VALUE(String));
    }
#undef LODFLOW_VALUE
  }
  ReadExactReals(message, attribute);
  return attribute;
}

void Write(const Attribute& attribute, proto::Attr& message) {
  LODFLOW_CHECK(message.ParseFromString(attribute.stored), "a stored attribute is damaged");
  message.set_type(static_cast<proto::AttrType>(attribute.type));
  const FieldDescriptor* field = ValueField(attribute.type);
  const Reflection& reflection = *proto::Attr::GetReflection();
#define LODFLOW_STORE(Type, T, values)                                                   \
  for (const auto& value : (values)) {                                                   \
    field->is_repeated() ? reflection.Add##Type(&message, field, static_cast<T>(value))  \
                         : reflection.Set##Type(&message, field, static_cast<T>(value)); \
  }                                                                                      \
  break
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_BOOL:
      LODFLOW_STORE(Bool, bool, attribute.integers);
    case FieldDescriptor::CPPTYPE_INT32:
      LODFLOW_STORE(Int32, int32_t, attribute.integers);
    case FieldDescriptor::CPPTYPE_INT64:
      LODFLOW_STORE(Int64, int64_t, attribute.integers);
    case FieldDescriptor::CPPTYPE_FLOAT:
      LODFLOW_STORE(Float, float, attribute.reals);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      LODFLOW_STORE(Double, double, attribute.reals);
    case FieldDescriptor::CPPTYPE_STRING:
      LODFLOW_STORE(String, std::string, attribute.strings);
    default:
      break;
  }
#undef LODFLOW_STORE
  WriteExactReals(attribute, message);
}

using SlotMessages = google::protobuf::RepeatedPtrField<proto::Slot>;

std::vector<Slot> Read(const SlotMessages& messages) {
  std::vector<Slot> slots;
  for (const proto::Slot& slot : messages) {
    LODFLOW_CHECK(slot.has_parameter(), "a slot has no `parameter`");
    slots.push_back({slot.parameter(), {slot.arguments().begin(), slot.arguments().end()}});
  }
  return slots;
}

void Write(const std::vector<Slot>& slots, SlotMessages& messages) {
  for (const Slot& slot : slots) {
    proto::Slot& message = *messages.Add();
    message.set_parameter(slot.name);
    for (const std::string& argument : slot.arguments) message.add_arguments(argument);
  }
}

OpDesc Read(const proto::OpDesc& message) {
  LODFLOW_CHECK(message.has_type(), "it has no `type`");
  OpDesc op = {message.type(), Read(message.inputs()), Read(message.outputs())};
  for (const proto::Attr& attr : message.attrs()) {
    LODFLOW_CHECK(attr.has_name(), "an attribute has no `name`");
    LODFLOW_CHECK(!op.FindAttr(attr.name()), "attribute {} is given twice", attr.name());
    op.attrs.emplace_back(attr.name(),
                          Within("attribute " + attr.name(), [&] { return Read(attr); }));
  }
  if (message.has_is_target()) op.is_target = message.is_target();
  return op;
}

void Write(const OpDesc& op, const OpDesc::Attributes& implied, proto::OpDesc& message) {
  message.set_type(op.type);
  Write(op.inputs, *message.mutable_inputs());
  Write(op.outputs, *message.mutable_outputs());
  for (const auto& [name, value] : InFluidsTypes(op)) {
    if (std::ranges::count(implied, std::pair(name, value)) > 0) continue;
    proto::Attr& attr = *message.add_attrs();
    Write(value, attr);
    attr.set_name(name);
  }
  if (op.is_target) message.set_is_target(*op.is_target);
}

VarDesc Read(const proto::VarDesc& message) {
  VarDesc var = {message.name()};
  var.persistable = message.persistable();
  var.stop_gradient = message.stop_gradient();
  const proto::VarType& type = message.type();
  if (!type.has_type() && !type.has_lod_tensor() && !type.has_tensor_array()) return var;

  var.kind = !type.has_type() && type.has_tensor_array() ? Kind::kArray : Kind(type.type());
  constexpr std::array kSupported = {Kind::kTensor,     Kind::kFeedList,  Kind::kFetchList,
                                     Kind::kStepScopes, Kind::kRankTable, Kind::kArray};
  if (std::ranges::count(kSupported, var.kind) == 0) var.kind = Kind::kUnsupported;
  const proto::LoDDesc& lod = var.kind == Kind::kArray ? type.tensor_array() : type.lod_tensor();
  if (!lod.has_tensor()) {
    if (var.kind == Kind::kTensor) var.kind = Kind::kUnspecified;
    return var;
  }
  LODFLOW_CHECK(lod.tensor().has_data_type(), "'{}' has no `data_type`", var.name);
  const std::optional<DataType> dtype = FindDataType(lod.tensor().data_type());
  if (!dtype) var.kind = Kind::kUnsupported;
  var.dtype = dtype.value_or(var.dtype);
  // Fluid multiplies unknown sizes as it does others: flattening [-1, 7] declares [-7].
  for (const int64_t size : lod.tensor().dims()) var.dims.push_back(std::max(size, kUnknown));
  var.lod_level = lod.lod_level();
  return var;
}

// Fields that have not changed are left as they were stored, even if that is an explicit default.
void Write(const VarDesc& var, proto::VarDesc& message) {
  if (var.stored) message = *var.stored;
  const VarDesc old = Read(message);
  message.set_name(var.name);
  if (var.persistable != old.persistable) message.set_persistable(var.persistable);
  if (var.stop_gradient != old.stop_gradient) message.set_stop_gradient(var.stop_gradient);
  if (var.kind == Kind::kUnsupported) return;

  proto::VarType& type = *message.mutable_type();
  type.set_type(proto::VarType::Type(var.kind == Kind::kUnspecified ? Kind::kTensor : var.kind));
  if (var.kind != Kind::kTensor && var.kind != Kind::kArray) return;
  const bool still_scalar =
      var.kind == Kind::kTensor && old.dims.rank() == 0 && var.dims == Dims{1};
  if (var.kind == old.kind && var.dtype == old.dtype && (var.dims == old.dims || still_scalar) &&
      var.lod_level == old.lod_level) {
    return;
  }
  auto& lod = var.kind == Kind::kArray ? *type.mutable_tensor_array() : *type.mutable_lod_tensor();
  lod.mutable_tensor()->set_data_type(static_cast<proto::VarType::Type>(ToCode(var.dtype)));
  lod.mutable_tensor()->mutable_dims()->Assign(var.dims.begin(), var.dims.end());
  lod.set_lod_level(var.lod_level);
}

}  // namespace

ProgramDesc FromProto(const std::shared_ptr<const proto::ProgramDesc>& message) {
  LODFLOW_CHECK(message->blocks_size() > 0, "the program has no blocks");
  ProgramDesc program = {{}, message};
  for (const proto::BlockDesc& stored : message->blocks()) {
    const int index = static_cast<int>(program.blocks.size());
    LODFLOW_CHECK(!stored.has_idx() || stored.idx() == index,
                  "block {} has idx {}; blocks must be listed in order", index, stored.idx());
    BlockDesc& block = program.blocks.emplace_back();
    block.parent = stored.has_parent_idx() ? stored.parent_idx() : -1;
    block.forward = stored.forward_block_idx();
    Within(Format("block {}", index), [&] {
      for (const proto::VarDesc& var : stored.vars()) {
        block.AddVar(Read(var)).stored = {message, &var};
      }
    });
    for (const proto::OpDesc& op : stored.ops()) {
      const std::string where = Format("block {}, operator {}", index, block.ops.size());
      OpDesc& read = block.ops.emplace_back(Within(where, [&] { return Read(op); }));
      for (auto& [name, value] : ImpliedAttributes(program, index, read)) {
        if (read.FindAttr(name) == nullptr) read.SetAttr(name, std::move(value));
      }
    }
  }
  return program;
}

void ToProto(const ProgramDesc& program, proto::ProgramDesc& message) {
  if (program.stored) message = *program.stored;
  const int count = static_cast<int>(program.blocks.size());
  while (message.blocks_size() > count) message.mutable_blocks()->RemoveLast();
  for (int index = 0; index < count; ++index) {
    const BlockDesc& block = program.blocks[index];
    proto::BlockDesc& stored =
        index < message.blocks_size() ? *message.mutable_blocks(index) : *message.add_blocks();
    stored.set_idx(index);
    stored.set_parent_idx(block.parent);
    if (stored.forward_block_idx() != block.forward) stored.set_forward_block_idx(block.forward);
    stored.clear_vars();
    stored.clear_ops();
    for (const VarDesc& var : block.vars()) Write(var, *stored.add_vars());
    for (const OpDesc& op : block.ops)
      Write(op, ImpliedAttributes(program, index, op), *stored.add_ops());
  }
}

}  // namespace lodflow
