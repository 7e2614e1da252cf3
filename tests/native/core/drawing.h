// What the operators' tests share: random inputs, threads, and a run on each instruction set.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "dense_tensor.h"
#include "warpgather/context.h"

namespace warpgather::testing {

class Drawing {
 public:
  explicit Drawing(int seed) : random_(seed) {}

  int64_t operator()(int64_t least, int64_t most) {
    return std::uniform_int_distribution(least, most)(random_);
  }

  int64_t rarely_zero(int64_t most) { return (*this)(0, 30) == 0 ? 0 : (*this)(1, most); }

  // Any float dtype that goes with a table of this one.
  DType beside(DType table) {
    return table == DType::float64 ? table : static_cast<DType>((*this)(0, 2));
  }

  // Some of a `wild` tensor's numbers are huge or not finite.
  DenseTensor tensor(DType dtype, std::vector<int64_t> sizes, bool wild = false) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const std::array wild_numbers{1e7, -3e38, kInfinity, -kInfinity, std::nan("")};
    DenseTensor result(dtype, std::move(sizes));
    for (int64_t i = 0; i < result.count(); ++i) {
      const double number = wild && (*this)(0, 20) == 0
                                ? wild_numbers.at((*this)(0, 4))
                                : std::uniform_real_distribution(-0.3, 1.3)(random_);
      if (result.has_16_bits()) {
        result.set(i, static_cast<uint16_t>(wild ? (*this)(0, 0xffff) : (*this)(0x3000, 0x3fff)));
      } else if (dtype == DType::float32) {
        result.set(i, static_cast<float>(number));
      } else {
        result.set(i, number);
      }
    }
    return result;
  }

  // Fills int64 (height, width) pairs, and returns their pixels.
  int64_t fill_shapes(DenseTensor& shapes) {
    int64_t pixels = 0;
    for (int64_t level = 0; level < shapes.count() / 2; ++level) {
      const std::array sides{(*this)(1, 12), (*this)(1, 12)};
      shapes.set(level, sides);
      pixels += sides[0] * sides[1];
    }
    return pixels;
  }

 private:
  std::mt19937 random_;
};

inline void on_new_threads(int count, const std::function<void(int)>& task) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int index = 0; index < count; ++index) threads.emplace_back(task, index);
}

class EachIsa : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    setenv("WARPGATHER_CPU_ISA", GetParam(), 1);
    try {
      ASSERT_STREQ(cpu_isa(), GetParam());
    } catch (const std::invalid_argument&) {
      GTEST_SKIP() << "the processor has no " << GetParam();
    }
  }

  void TearDown() override { unsetenv("WARPGATHER_CPU_ISA"); }
};

}  // namespace warpgather::testing
