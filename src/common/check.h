// Argument checks whose messages name the operator, the argument, what was expected and what came.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "warpgather/context.h"
#include "warpgather/tensor.h"

namespace warpgather {

// Kernels count along any one axis in 32 bits; offsets, which multiply axes, have 64.
inline constexpr int64_t kMaxAxisSize = INT32_MAX;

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

class Checker {
 public:
  explicit constexpr Checker(const char* operator_name) : operator_name_(operator_name) {}

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << operator_name_ << ": ";
    (message << ... << parts);
    throw std::invalid_argument(message.str());
  }

  void shape(Argument argument, std::initializer_list<Axis> axes) const;
  void dtype(Argument argument, std::initializer_list<DType> allowed, const char* why = "") const;
  void dense(Argument argument) const;
  // `device` is that of the argument called value, which the others follow.
  void same_device(Argument argument, Device device) const;
  void runs_on(Device device, const CpuContext& context) const;
  void runs_on(Device device, const CudaContext& context) const;
  void workspace(Workspace workspace, size_t needed_bytes) const;

 private:
  const char* operator_name_;
};

}  // namespace warpgather
