// The library that every build has: the schemas, and the CPU kernels on PyTorch's threads.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "dcn.h"
#include "deformable_aggregation.h"
#include "geometric_kernel_attn.h"
#include "lsh.h"
#include "max_pool2d.h"
#include "ms_deform_attn.h"

namespace warpgather::binding {
namespace {

void on_torch_threads(int count, const std::function<void(int)>& task) {
  torch::stable::parallel_for(0, count, 1, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) task(static_cast<int>(index));
  });
}

class CpuBackend {
 public:
  explicit CpuBackend(Device /*device*/, bool /*repeatable*/ = true) {}

  Workspace workspace(const char* op, size_t bytes) {
    const std::array words{static_cast<int64_t>(bytes / sizeof(float) + 1)};
    const Tensor& tensor = workspace_.emplace(allocate(op, words, DType::float32, {}));
    return {static_cast<std::byte*>(tensor.mutable_data_ptr()), bytes};
  }

  CpuContext context{.threads = static_cast<int>(torch::stable::get_num_threads()),
                     .parallel_for = on_torch_threads};

 private:
  std::optional<Tensor> workspace_;
};

}  // namespace

STABLE_TORCH_LIBRARY(warpgather, library) {
  ms_deform_attn::define(library);
  geometric_kernel_attn::define(library);
  dcn::define(library);
  deformable_aggregation::define(library);
  lsh::define(library);
  max_pool2d::define(library);
}

STABLE_TORCH_LIBRARY_IMPL(warpgather, CPU, library) {
  ms_deform_attn::implement<CpuBackend>(library);
  geometric_kernel_attn::implement<CpuBackend>(library);
  dcn::implement<CpuBackend>(library);
  deformable_aggregation::implement<CpuBackend>(library);
  lsh::implement<CpuBackend>(library);
  max_pool2d::implement<CpuBackend>(library);
}

}  // namespace warpgather::binding
