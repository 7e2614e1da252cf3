// Turns a fuzzer's bytes into arguments of the C interface. They are mostly valid, so that the
// kernels run, and own exactly the memory that they describe, so that any overrun is seen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "warpgather/c_api.h"

namespace warpgather::fuzzing {

using Sizes = std::vector<int64_t>;

// The most elements that are really allocated for one tensor.
inline constexpr double kMostElements = 1 << 17;

int64_t bytes_of(int32_t dtype);
double elements_of(std::span<const int64_t> sizes);
Sizes sizes_of(const warpgather_tensor& tensor);

class Arguments {
 public:
  explicit Arguments(std::span<const uint8_t> bytes);

  // Once the bytes run out, these give `least` and false.
  int64_t between(int64_t least, int64_t most);
  bool one_in(int64_t times);

  // Mostly from 1 to `most`. In some calls many are huge, to reach the products that could
  // overflow.
  int64_t size(int64_t most);
  // Of a map.
  int64_t side();
  // Rarely, something else takes the place of `number`.
  int64_t disturbed(int64_t number);
  int32_t float_dtype();
  int32_t float_dtype_beside(const warpgather_tensor& table);

  warpgather_tensor dense(int32_t dtype, const Sizes& sizes);
  warpgather_tensor strided(int32_t dtype, const Sizes& sizes);
  // Shapes or starts, which even a call that only asks for the workspace reads.
  warpgather_tensor geometry(const Sizes& sizes, const Sizes& numbers);
  const int64_t* keep(const Sizes& numbers);
  void own(std::vector<std::byte> memory) { memory_.push_back(std::move(memory)); }

  // A tensor describes more memory than it has, so only the workspace may be asked for.
  [[nodiscard]] bool is_imaginary() const { return is_imaginary_; }
  void become_imaginary() { is_imaginary_ = true; }
  // Small tensors can still make a job that takes minutes under the sanitizers.
  void expect_steps(const Sizes& factors) { is_imaginary_ |= elements_of(factors) > 1 << 26; }

 private:
  int64_t extreme();
  Sizes drawn_strides(const Sizes& sizes);
  warpgather_tensor described(int32_t dtype, Sizes sizes, bool has_strides);
  // Returns whether that was possible.
  bool allocate(warpgather_tensor& tensor);
  void fill(std::span<std::byte> memory, int32_t dtype);

  std::span<const uint8_t> bytes_;
  std::minstd_rand random_;
  bool is_huge_;
  std::deque<std::vector<std::byte>> memory_;
  std::deque<Sizes> lists_;
  bool is_imaginary_ = false;
};

}  // namespace warpgather::fuzzing
