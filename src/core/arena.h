#pragma once

#include <cstddef>
#include <cstdint>

#include "core/inline.h"

namespace warpgather {

// Cuts a workspace into cache-line-aligned buffers. Without memory it only counts, so the code that
// lays a workspace out is also the code that sizes it.
class Arena {
 public:
  static constexpr int64_t kAlignment = 128;

  WARPGATHER_INLINE explicit Arena(std::byte* memory = nullptr)
      : next_(round_up(reinterpret_cast<intptr_t>(memory), kAlignment)) {}

  template <class T>
  WARPGATHER_INLINE T* take(int64_t count) {
    const intptr_t address = next_ + used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return reinterpret_cast<T*>(address);
  }

  // Includes the room to align the first buffer.
  [[nodiscard]] WARPGATHER_INLINE size_t bytes_needed() const {
    return used_ == 0 ? 0 : used_ + kAlignment;
  }

 private:
  intptr_t next_;
  int64_t used_ = 0;
};

// Equal buffers in a workspace, no two in one cache line.
class Buffers {
 public:
  Buffers(Arena& arena, int64_t count, int64_t bytes)
      : stride_(round_up(bytes, Arena::kAlignment)),
        first_(arena.take<std::byte>(count * stride_)) {}

  std::byte* operator[](int64_t index) const { return first_ + index * stride_; }

 private:
  int64_t stride_;
  std::byte* first_;
};

}  // namespace warpgather
