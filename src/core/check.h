// Argument checks whose messages name the operator, the argument, what was expected and what came.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <sstream>
#include <stdexcept>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather {

// Kernels count along any one axis in 32 bits; offsets, which multiply axes, have 64.
inline constexpr int64_t kMaxAxisSize = INT32_MAX;
// More than any machine holds, and so few that bytes and workspaces cannot overflow 63 bits.
inline constexpr int64_t kMaxElements = int64_t{1} << 48;

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);

bool has_no_elements(const TensorView& view);

struct Argument {
  const char* name;
  const TensorView& view;
};

struct Axis {
  static constexpr int64_t kAnySize = -1;
  const char* name;
  int64_t size = kAnySize;
};

// Memory that a call fills.
struct Result {
  void* data;
  int64_t bytes;

  void clear_on_host() const {
    if (bytes > 0) std::memset(data, 0, bytes);
  }
};

// No bytes if it is null, as a gradient that is not wanted is.
Result optional_result(void* data, int64_t elements, DType dtype);

class Checker {
 public:
  // The table is the argument whose rows are read. The others follow its device and dtype.
  explicit constexpr Checker(const char* operator_name, const char* table_name = "value")
      : operator_name_(operator_name), table_name_(table_name) {}

  [[nodiscard]] const char* table_name() const { return table_name_; }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << operator_name_ << ": ";
    (message << ... << parts);
    throw std::invalid_argument(message.str());
  }

  // Also checks that the sizes and strides are ones that memory can have.
  void shape(Argument argument, std::initializer_list<Axis> axes) const;
  // For a result, or anything else whose size is a product of several arguments' sizes.
  void elements(const char* name, std::initializer_list<int64_t> sizes) const;
  // The table's name follows any `relation`, such as " like ", in the message.
  void dtype(Argument argument, std::initializer_list<DType> allowed,
             const char* relation = nullptr) const;
  void dense(Argument argument) const;
  void same_device(Argument argument, Device device) const;
  // Floats, or integers too, that can be computed with a table of that dtype.
  void computed_with(Argument argument, DType table_dtype, bool may_be_integers = false) const;
  // Locations or weights, but for their shape.
  void samples(Argument argument, const TensorView& table, bool may_be_integers = false) const;
  void grad_output(const TensorView& view, std::initializer_list<Axis> axes, DType table_dtype,
                   Device device) const;
  [[nodiscard]] Result output(void* data, int64_t bytes) const;
  void runs_on(Device device, const CpuContext& context) const;
  void runs_on(Device device, const CudaContext& context) const;
  [[nodiscard]] Workspace workspace(const WorkspaceAllocator& allocate, size_t needed_bytes) const;

 private:
  void elements(const char* name, std::span<const int64_t> sizes) const;
  void strides(Argument argument) const;

  const char* operator_name_;
  const char* table_name_;
};

}  // namespace warpgather
