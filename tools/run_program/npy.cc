#include "tools/run_program/npy.h"

#include <array>
#include <charconv>
#include <sstream>

#include "framework/io/bytes.h"
#include "framework/io/elements.h"
#include "platform/memory/allocator.h"

namespace lodflow {
namespace {

constexpr std::string_view kSignature = "\x93NUMPY";

// NumPy's code for a type, without the byte order: "f4".
template <class T>
std::string CodeOf() {
  const char* integer = std::is_same_v<T, bool> ? "b" : (std::is_signed_v<T> ? "i" : "u");
  return Format("{}{}", std::is_integral_v<T> ? integer : "f", sizeof(T));
}

// The header is a Python literal: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
struct Header {
  explicit Header(std::string_view text) {
    const auto value_of = [&](std::string_view key) {
      const size_t at = text.find(Format("'{}':", key));
      LODFLOW_CHECK(at != std::string_view::npos, "its header has no {}", key);
      const std::string_view rest = text.substr(at + key.size() + 3);
      return rest.substr(std::min(rest.find_first_not_of(' '), rest.size()));
    };
    const std::string_view descr = value_of("descr");
    LODFLOW_CHECK(descr.size() > 2 && descr[0] == '\'', "it holds records, not numbers");
    big_endian = descr[1] == '>';
    code = descr.substr(2, descr.find('\'', 2) - 2);
    fortran_order = value_of("fortran_order").starts_with("True");

    const std::string_view shape = value_of("shape");
    LODFLOW_CHECK(shape.starts_with('('), "its shape is damaged");
    std::istringstream sizes(std::string(shape.substr(1, shape.find(')') - 1)));
    for (std::string word; std::getline(sizes >> std::ws, word, ',');) {
      int64_t size = -1;
      std::from_chars(word.data(), word.data() + word.size(), size);
      LODFLOW_CHECK(size >= 0, "its shape is damaged");
      dims.push_back(size);
    }
    dims = dims.AtLeast1D();
  }

  // Where the file has the element that is `index` in row-major order.
  int64_t PositionOf(int64_t index) const {
    if (!fortran_order) return index;
    int64_t position = 0;
    for (int axis = dims.rank() - 1; axis >= 0; --axis) {
      position = position * dims[axis] + index % dims[axis];
      index /= dims[axis];
    }
    return position;
  }

  std::string code;
  bool big_endian = false;
  bool fortran_order = false;
  Dims dims;
};

template <class From>
auto Widened(const char* stored, bool big_endian) {
  std::array<char, sizeof(From)> bytes;
  std::ranges::copy_n(stored, sizeof(From), bytes.begin());
  if (big_endian) std::ranges::reverse(bytes);
  if constexpr (std::is_same_v<From, bool>) {
    return int64_t{bytes[0] != 0};
  } else if constexpr (std::is_integral_v<From>) {
    const auto value = std::bit_cast<From>(bytes);
    LODFLOW_CHECK(std::in_range<int64_t>(value), "{} does not fit in int64", std::to_string(value));
    return Convert<int64_t>(value);
  } else {
    return Convert<double>(std::bit_cast<From>(bytes));
  }
}

// Whether the file's elements are of type From.
template <class From>
bool ReadAs(const Header& header, std::string_view data, Tensor& tensor) {
  if (header.code != CodeOf<From>()) return false;
  LODFLOW_CHECK(tensor.numel() * sizeof(From) == data.size(),
                "the shape {} needs {} bytes, and it has {}", header.dims,
                tensor.numel() * sizeof(From), data.size());
  VisitType(tensor.dtype(), [&]<class T>(T) {
    T* to = reinterpret_cast<T*>(tensor.Allocate(HostAllocator()));
    for (int64_t i = 0; i < tensor.numel(); ++i) {
      const char* stored = data.data() + header.PositionOf(i) * sizeof(From);
      to[i] = ElementFrom<T>(Widened<From>(stored, header.big_endian));
    }
  });
  return true;
}

template <class... Froms>
bool ReadAsAny(const Header& header, std::string_view data, Tensor& tensor) {
  return (ReadAs<Froms>(header, data, tensor) || ...);
}

}  // namespace

Tensor ParseNpy(std::string_view bytes, DataType dtype) {
  LODFLOW_CHECK(bytes.starts_with(kSignature), "it is not a NumPy array");
  Take(bytes, kSignature.size());
  const int version = Take<uint16_t>(bytes) & 0xff;
  LODFLOW_CHECK(version >= 1 && version <= 3, "version {} of the .npy format is unknown", version);
  const Header header(Take(bytes, version == 1 ? Take<uint16_t>(bytes) : Take<uint32_t>(bytes)));
  LODFLOW_CHECK(header.code != "O",
                "it holds pickled Python objects; store the rows as x, and the offsets as x.lod0");
  Tensor tensor(dtype, header.dims);
  const bool known = ReadAsAny<bool, int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t,
                               uint64_t, float16, float, double>(header, bytes, tensor);
  LODFLOW_CHECK(known, "its type '{}' is no bool, integer or float of up to 64 bits", header.code);
  return tensor;
}

std::string ToNpy(const Tensor& tensor) {
  std::string npy(kSignature);
  VisitType(tensor.dtype(), [&]<class T>(T) {
    using Stored = std::conditional_t<std::is_same_v<T, bfloat16>, float, T>;
    std::string header = Format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},)}}",
                                CodeOf<Stored>(), Join(tensor.dims()));
    // The data starts at a multiple of 64 bytes. The version, the length and a line feed take 5.
    header.append(-(npy.size() + 5 + header.size()) % 64, ' ').push_back('\n');
    Put(uint16_t{1}, npy);
    Put(static_cast<uint16_t>(header.size()), npy);
    npy += header;
    if constexpr (std::is_same_v<T, Stored>) {
      Put(tensor.raw_data(), tensor.bytes(), npy);
    } else {
      for (const T value : std::span(tensor.data<T>(), tensor.numel()))
        Put(Convert<Stored>(value), npy);
    }
  });
  return npy;
}

}  // namespace lodflow
