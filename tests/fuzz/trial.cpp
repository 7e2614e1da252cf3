#include "trial.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace warpgather::fuzzing {
namespace {

constexpr size_t kMostResults = 3;
constexpr size_t kMostWorkspaceBytes = size_t{1} << 24;

void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(std::string(promise) + "; " + warpgather_last_error());
}

bool succeeded(warpgather_status status) {
  require(status == WARPGATHER_OK || status == WARPGATHER_INVALID_ARGUMENT,
          "a call on the CPU succeeds, or refuses an argument");
  return status == WARPGATHER_OK;
}

void last_task_first(void* /*pool*/, int32_t count, warpgather_task task, void* closure) {
  while (count-- > 0) task(closure, count);
}

class Trial {
 public:
  Trial(Arguments& arguments, const Pass& pass) : pass_(pass) {
    for (void*& pointer : placeholders_) pointer = arguments.one_in(8) ? nullptr : &placeholder_;
  }

  bool ask_for_workspace(warpgather_context& context) const {
    const bool is_valid = succeeded(pass_.call(placeholders_, &context, &context.workspace_bytes));
    require(context.workspace_bytes < size_t{1} << 62, "the workspace's size does not overflow");
    return is_valid;
  }

  // Memory starts out as `filler` bytes.
  Results run(warpgather_context context, const std::vector<ResultShape>& shapes,
              std::byte filler) const {
    std::vector workspace(context.workspace_bytes, filler);
    context.workspace = workspace.data();
    Results results(kMostResults);
    std::array<void*, kMostResults> pointers{};
    for (size_t index = 0; index < shapes.size(); ++index) {
      if (placeholders_.at(index) == nullptr) continue;
      const auto count = static_cast<size_t>(elements_of(shapes[index].sizes));
      results[index].assign(count * shapes[index].element_bytes, filler);
      pointers.at(index) = results[index].data();
    }
    const Results before = results;
    if (succeeded(pass_.call(pointers, &context, nullptr))) return results;
    require(results == before, "a refused call writes nothing");
    return {};
  }

 private:
  const Pass& pass_;
  int64_t placeholder_ = 0;
  std::array<void*, kMostResults> placeholders_{};
};

}  // namespace

Results try_pass(Arguments& arguments, const Pass& pass) {
  const Trial trial(arguments, pass);
  warpgather_context serial{};
  warpgather_context shared{};
  shared.threads = static_cast<int32_t>(arguments.size(9));
  shared.parallel_for = last_task_first;
  if (!trial.ask_for_workspace(serial) || !trial.ask_for_workspace(shared)) return {};

  const std::vector<ResultShape> shapes = pass.shapes();
  const auto is_large = [](const ResultShape& shape) {
    return elements_of(shape.sizes) > kMostElements;
  };
  if (arguments.is_imaginary() || shared.workspace_bytes > kMostWorkspaceBytes ||
      std::any_of(shapes.begin(), shapes.end(), is_large)) {
    return {};
  }
  Results results = trial.run(serial, shapes, std::byte{0});
  require(results == trial.run(shared, shapes, std::byte{0xff}),
          "results depend on neither the threads nor what memory held");
  return results;
}

}  // namespace warpgather::fuzzing
