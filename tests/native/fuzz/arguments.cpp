#include "arguments.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace warpgather::fuzzing {
namespace {

template <class T>
void put(std::byte* target, T element) {
  std::memcpy(target, &element, sizeof(T));
}

// For sizes that no tensor has, the products wrap around.
Sizes strides_in_order(const Sizes& sizes, const Sizes& innermost_first, const Sizes& gaps) {
  Sizes strides(sizes.size());
  uint64_t stride = 1;
  for (const int64_t axis : innermost_first) {
    stride += gaps[axis];
    strides[axis] = static_cast<int64_t>(stride);
    stride *= sizes[axis];
  }
  return strides;
}

}  // namespace

int64_t bytes_of(int32_t dtype) {
  if (dtype == WARPGATHER_FLOAT16 || dtype == WARPGATHER_BFLOAT16) return 2;
  return dtype == WARPGATHER_FLOAT32 || dtype == WARPGATHER_INT32 ? 4 : 8;
}

double elements_of(std::span<const int64_t> sizes) {
  double count = 1;
  for (const int64_t size : sizes) count *= std::abs(static_cast<double>(size));
  return count;
}

Sizes sizes_of(const warpgather_tensor& tensor) {
  return {tensor.sizes, tensor.sizes + std::clamp<int>(tensor.rank, 0, WARPGATHER_MAX_RANK)};
}

Arguments::Arguments(std::span<const uint8_t> bytes)
    : bytes_(bytes), random_(between(1, 255)), is_huge_(one_in(4)) {}

int64_t Arguments::between(int64_t least, int64_t most) {
  if (bytes_.empty()) return least;
  const int64_t byte = bytes_.front();
  bytes_ = bytes_.subspan(1);
  return least + byte % (most - least + 1);
}

bool Arguments::one_in(int64_t times) {
  return between(1, times) == times;
}

int64_t Arguments::extreme() {
  const uint64_t near_a_power = (uint64_t{1} << between(0, 63)) + between(-2, 2);
  return static_cast<int64_t>(one_in(5) ? -near_a_power : near_a_power);
}

int64_t Arguments::size(int64_t most) {
  if (is_huge_ && one_in(2)) return (int64_t{1} << between(0, 31)) - between(0, 1);
  if (!one_in(32)) return between(1, most);
  return one_in(2) ? extreme() : 0;
}

int64_t Arguments::side() {
  return is_huge_ && one_in(4) ? int64_t{1} << between(0, 24) : between(1, 9);
}

int64_t Arguments::disturbed(int64_t number) {
  if (!one_in(128)) return number;
  return one_in(2) ? extreme() : between(-1, 9);
}

int32_t Arguments::float_dtype() {
  return static_cast<int32_t>(between(WARPGATHER_FLOAT16, WARPGATHER_FLOAT64));
}

int32_t Arguments::float_dtype_beside(const warpgather_tensor& table) {
  if (table.dtype == WARPGATHER_FLOAT64) return table.dtype;
  return static_cast<int32_t>(between(WARPGATHER_FLOAT16, WARPGATHER_FLOAT32));
}

const int64_t* Arguments::keep(const Sizes& numbers) {
  return lists_.emplace_back(numbers).data();
}

Sizes Arguments::drawn_strides(const Sizes& sizes) {
  Sizes order(sizes.size());
  std::iota(order.rbegin(), order.rend(), 0);
  Sizes gaps(sizes.size());
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (one_in(4)) std::swap(order[axis], order[between(0, std::ssize(sizes) - 1)]);
    if (one_in(4)) gaps[axis] = between(1, 3);
  }
  Sizes strides = strides_in_order(sizes, order, gaps);
  for (int64_t& stride : strides) {
    if (one_in(8)) stride = static_cast<int64_t>(-static_cast<uint64_t>(stride));
    if (one_in(16)) stride = one_in(2) ? extreme() : 0;
  }
  return strides;
}

warpgather_tensor Arguments::described(int32_t dtype, Sizes sizes, bool has_strides) {
  for (int64_t& size : sizes) size = disturbed(size);
  warpgather_tensor tensor{};
  tensor.dtype = static_cast<int32_t>(disturbed(dtype));
  tensor.rank = static_cast<int32_t>(disturbed(std::ssize(sizes)));
  std::copy(sizes.begin(), sizes.end(), tensor.sizes);
  tensor.device = one_in(256) ? -1 : WARPGATHER_DEVICE_CPU;
  if (has_strides) tensor.strides = keep(drawn_strides(sizes_of(tensor)));
  return tensor;
}

bool Arguments::allocate(warpgather_tensor& tensor) {
  const Sizes sizes = sizes_of(tensor);
  double before = 0;
  double from_first = elements_of(sizes);
  const bool is_small = from_first <= kMostElements;
  if (tensor.strides != nullptr && from_first > 0) {
    from_first = 1;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      const double reach = (std::abs(static_cast<double>(sizes[axis])) - 1) * tensor.strides[axis];
      (reach < 0 ? before : from_first) += std::abs(reach);
    }
  }
  if (!is_small || before + from_first > kMostElements) {
    tensor.data = keep({0});
    return false;
  }
  const int64_t element = bytes_of(tensor.dtype);
  // One element more at the start takes the data off the alignment of vectors.
  const auto skipped = static_cast<int64_t>(before) + (one_in(4) ? 1 : 0);
  auto& memory = memory_.emplace_back((skipped + static_cast<int64_t>(from_first)) * element);
  fill(memory, tensor.dtype);
  tensor.data = memory.data() + skipped * element;
  return true;
}

void Arguments::fill(std::span<std::byte> memory, int32_t dtype) {
  const bool is_wild = one_in(4);
  const int64_t element = bytes_of(dtype);
  for (size_t offset = 0; offset < memory.size(); offset += element) {
    std::byte* target = &memory[offset];
    const auto step = static_cast<int32_t>(random_() % 1024);
    const double number = step / 640.0 - 0.3;
    if (is_wild && step % 8 == 0) {
      std::generate_n(target, element, [&] { return static_cast<std::byte>(random_() >> 8); });
    } else if (dtype == WARPGATHER_FLOAT32) {
      put(target, static_cast<float>(number));
    } else if (dtype == WARPGATHER_FLOAT64) {
      put(target, number);
    } else if (element == 2) {
      put(target,
          static_cast<uint16_t>(dtype == WARPGATHER_FLOAT16 ? 0x3000 + 4 * step : 0x3c00 + step));
    } else if (element == 4) {
      put(target, step % 9 - 2);
    } else {
      put(target, int64_t{step % 9 - 2});
    }
  }
}

warpgather_tensor Arguments::dense(int32_t dtype, const Sizes& sizes) {
  warpgather_tensor tensor = described(dtype, sizes, one_in(64));
  is_imaginary_ |= !allocate(tensor);
  return tensor;
}

warpgather_tensor Arguments::strided(int32_t dtype, const Sizes& sizes) {
  warpgather_tensor tensor = described(dtype, sizes, one_in(2));
  is_imaginary_ |= !allocate(tensor);
  return tensor;
}

warpgather_tensor Arguments::geometry(const Sizes& sizes, const Sizes& numbers) {
  warpgather_tensor tensor =
      described(one_in(2) ? WARPGATHER_INT32 : WARPGATHER_INT64, sizes, one_in(32));
  if (!allocate(tensor)) {
    tensor.data = nullptr;
    return tensor;
  }
  const int64_t element = bytes_of(tensor.dtype);
  if (tensor.strides != nullptr || sizes_of(tensor) != sizes) return tensor;
  auto* target = static_cast<std::byte*>(const_cast<void*>(tensor.data));
  for (const int64_t number : numbers) {
    const int64_t written = disturbed(number);
    std::memcpy(target, &written, element);
    target += element;
  }
  return tensor;
}

}  // namespace warpgather::fuzzing
