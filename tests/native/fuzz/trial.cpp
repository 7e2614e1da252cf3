#include "trial.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace warpgather::fuzzing {
namespace {

constexpr size_t kMostWorkspaceBytes = size_t{1} << 24;

using Contents = std::vector<std::vector<std::byte>>;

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

bool ask_for_workspace(const Pass& pass, warpgather_context& context) {
  const bool is_valid = succeeded(pass(&context, &context.workspace_bytes));
  require(context.workspace_bytes < size_t{1} << 63, "the workspace's size does not overflow");
  return is_valid;
}

// Gives memory to the fields that are not null. It starts out as `filler` bytes.
bool run(const Pass& pass, warpgather_context context, const std::vector<Result>& results,
         std::byte filler, Contents& contents) {
  std::vector workspace(context.workspace_bytes, filler);
  context.workspace = workspace.data();
  for (const Result& result : results) {
    if (*result.field == nullptr) continue;
    const auto bytes = static_cast<size_t>(elements_of(result.sizes)) * result.element_bytes;
    contents.emplace_back().reserve(std::max<size_t>(bytes, 1));  // So that it is not null.
    contents.back().assign(bytes, filler);
    *result.field = contents.back().data();
  }
  const Contents before = contents;
  if (succeeded(pass(&context, nullptr))) return true;
  require(contents == before, "a refused call writes nothing");
  return false;
}

bool runs_alike(Arguments& arguments, const Pass& pass, const std::vector<Result>& results) {
  auto serial = blank<warpgather_context>();
  auto shared = blank<warpgather_context>();
  shared.threads = static_cast<int32_t>(arguments.size(9));
  shared.parallel_for = last_task_first;
  if (!ask_for_workspace(pass, serial) || !ask_for_workspace(pass, shared)) return false;

  const auto is_large = [](const Result& result) {
    return elements_of(result.sizes) > kMostElements;
  };
  if (arguments.is_imaginary() || shared.workspace_bytes > kMostWorkspaceBytes ||
      std::any_of(results.begin(), results.end(), is_large)) {
    return false;
  }
  Contents first;
  Contents second;
  if (!run(pass, serial, results, std::byte{0}, first)) return false;
  require(run(pass, shared, results, std::byte{0xff}, second) && first == second,
          "results depend on neither the threads nor what memory held");
  for (std::vector<std::byte>& memory : second) arguments.own(std::move(memory));
  return true;
}

}  // namespace

bool try_pass(Arguments& arguments, const Pass& pass, const std::vector<Result>& results) {
  static int64_t unwritten = 0;
  for (const Result& result : results) *result.field = arguments.one_in(8) ? nullptr : &unwritten;
  if (runs_alike(arguments, pass, results)) return true;
  for (const Result& result : results) *result.field = &unwritten;
  arguments.become_imaginary();
  return false;
}

}  // namespace warpgather::fuzzing
