#include "core/check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "core/dtype.h"

namespace warpgather {
namespace {

std::ostream& operator<<(std::ostream& stream, const Axis& axis) {
  stream << axis.name;
  return axis.size == Axis::kAnySize ? stream : stream << '=' << axis.size;
}

template <class Items>
std::string joined(const Items& items, const char* last_separator = ", ") {
  std::ostringstream text;
  size_t index = 0;
  for (const auto& item : items) {
    if (index > 0) text << (index + 1 == items.size() ? last_separator : ", ");
    text << item;
    ++index;
  }
  return text.str();
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  constexpr std::array kNames{"float16", "bfloat16", "float32", "float64", "int32", "int64"};
  return stream << kNames.at(static_cast<size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_host() ? stream << "cpu" : stream << "cuda:" << device.ordinal;
}

bool has_no_elements(const TensorView& view) {
  return std::find(view.sizes.begin(), view.sizes.end(), 0) != view.sizes.end();
}

Result optional_result(void* data, int64_t elements, DType dtype) {
  return {.data = data, .bytes = data == nullptr ? 0 : elements * size_of(dtype)};
}

void Checker::shape(Argument argument, std::initializer_list<Axis> axes) const {
  const auto& [name, view] = argument;
  const auto matches = [](int64_t size, const Axis& axis) {
    return axis.size == Axis::kAnySize || axis.size == size;
  };
  if (!std::equal(view.sizes.begin(), view.sizes.end(), axes.begin(), axes.end(), matches)) {
    fail(name, " must have shape [", joined(axes), "], but got [", joined(view.sizes), "]");
  }
  for (const int64_t size : view.sizes) {
    if (size < 0 || size > kMaxAxisSize) {
      fail(name, " must have sizes from 0 to ", kMaxAxisSize, ", but got [", joined(view.sizes),
           "]");
    }
  }
  elements(name, view.sizes);
  strides(argument);
  if (view.data == nullptr && !has_no_elements(view)) fail(name, " must have data, but is null");
}

void Checker::elements(const char* name, std::initializer_list<int64_t> sizes) const {
  elements(name, std::span(sizes));
}

void Checker::elements(const char* name, std::span<const int64_t> sizes) const {
  double count = 1;  // Exact up to the limit, and it cannot overflow.
  for (const int64_t size : sizes) count *= static_cast<double>(std::max<int64_t>(size, 1));
  if (count > kMaxElements) {
    fail(name, " must have at most 2^48 elements, an empty axis counted as 1, but has shape [",
         joined(sizes), "]");
  }
}

void Checker::strides(Argument argument) const {
  const auto& [name, view] = argument;
  if (view.strides.size() != view.sizes.size()) {
    fail(name, " must have ", view.sizes.size(), " strides, but got ", view.strides.size());
  }
  double reach = 0;
  for (size_t axis = 0; axis < view.sizes.size(); ++axis) {
    const auto steps = static_cast<double>(std::max<int64_t>(view.sizes[axis] - 1, 0));
    reach += steps * std::abs(static_cast<double>(view.strides[axis]));
  }
  if (reach >= kMaxElements) {
    fail(name, " must span at most 2^48 elements, but has strides [", joined(view.strides),
         "] for shape [", joined(view.sizes), "]");
  }
}

void Checker::dtype(Argument argument, std::initializer_list<DType> allowed,
                    const char* relation) const {
  if (std::find(allowed.begin(), allowed.end(), argument.view.dtype) == allowed.end()) {
    fail(argument.name, " must be ", joined(allowed, " or "),
         relation == nullptr ? "" : std::string(relation) + table_name_, ", but got ",
         argument.view.dtype);
  }
}

void Checker::dense(Argument argument) const {
  const auto& [name, view] = argument;
  if (has_no_elements(view)) return;
  int64_t expected = 1;
  for (size_t axis = view.sizes.size(); axis-- > 0;) {
    if (view.sizes[axis] != 1 && view.strides[axis] != expected) {
      fail(name, " must be dense and row-major, but got strides [", joined(view.strides),
           "] for shape [", joined(view.sizes), "]");
    }
    expected *= view.sizes[axis];
  }
}

void Checker::same_device(Argument argument, Device device) const {
  if (argument.view.device != device) {
    fail(argument.name, " must be on ", device, " like ", table_name_, ", but is on ",
         argument.view.device);
  }
}

void Checker::computed_with(Argument argument, DType table_dtype, bool may_be_integers) const {
  using enum DType;
  const bool is_wide = table_dtype == float64;
  const char* relation = is_wide ? " beside float64 " : " beside 16-bit or float32 ";
  const auto allow = [&](auto... floats) {
    if (may_be_integers) return dtype(argument, {int32, int64, floats...}, relation);
    dtype(argument, {floats...}, relation);
  };
  is_wide ? allow(float64) : allow(float16, bfloat16, float32);
}

void Checker::samples(Argument argument, const TensorView& table, bool may_be_integers) const {
  computed_with(argument, table.dtype, may_be_integers);
  same_device(argument, table.device);
  dense(argument);
}

void Checker::grad_output(const TensorView& view, std::initializer_list<Axis> axes,
                          DType table_dtype, Device device) const {
  const Argument argument{"grad_output", view};
  shape(argument, axes);
  dtype(argument, {table_dtype}, " like ");
  same_device(argument, device);
  dense(argument);
}

Result Checker::output(void* data, int64_t bytes) const {
  if (data == nullptr && bytes > 0) fail("output must point to ", bytes, " bytes, but is null");
  return {.data = data, .bytes = bytes};
}

void Checker::runs_on(Device device, const CpuContext& context) const {
  if (!device.is_host()) fail(table_name_, " must be on cpu for a CpuContext, but is on ", device);
  if (context.threads < 1) fail("threads must be at least 1, but got ", context.threads);
}

void Checker::runs_on(Device device, const CudaContext& /*context*/) const {
  if (device.is_host()) {
    fail(table_name_, " must be on a CUDA device for a CudaContext, but is on cpu");
  }
}

Workspace Checker::workspace(const WorkspaceAllocator& allocate, size_t needed_bytes) const {
  if (needed_bytes == 0) return {};
  const Workspace workspace = allocate(needed_bytes);
  if (workspace.size() < needed_bytes) {
    fail("workspace must have ", needed_bytes, " bytes, but has ", workspace.size());
  }
  if (workspace.data() == nullptr) {
    fail("workspace must point to ", needed_bytes, " bytes, but is null");
  }
  const uintptr_t misalignment = reinterpret_cast<uintptr_t>(workspace.data()) % 16;
  if (misalignment != 0) {
    fail("workspace must be aligned to 16 bytes, but is ", misalignment, " bytes off");
  }
  return workspace;
}

}  // namespace warpgather
