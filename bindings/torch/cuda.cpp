// The CUDA kernels, on the inputs' device and PyTorch's current stream there.
#include <memory>

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "dcn.h"
#include "deformable_aggregation.h"
#include "geometric_kernel_attn.h"
#include "host.h"
#include "lsh.h"
#include "max_pool2d.h"
#include "ms_deform_attn.h"

namespace warpgather::binding {
namespace {

class CudaBackend {
 public:
  explicit CudaBackend(Device device, bool repeatable = false)
      : context{.repeatable = repeatable, .overrides = warpgather_host_cuda_overrides()},
        device_(device),
        guard_(device.ordinal) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.ordinal, &stream));
    context.stream = static_cast<CUstream_st*>(stream);
  }

  // PyTorch's allocator keeps it safe for work that is queued on the current stream. It is no
  // tensor, because deterministic mode would spend up to a tenth of the call filling that with NaN.
  Workspace workspace(const char* op, size_t bytes) {
    void* data = nullptr;
    if (aoti_torch_cuda_caching_allocator_raw_alloc(bytes, &data) != AOTI_TORCH_SUCCESS) {
      fail_to_allocate(op, bytes, device_);
    }
    workspace_.reset(data);
    return {static_cast<std::byte*>(data), bytes};
  }

  CudaContext context;

 private:
  struct Release {
    void operator()(void* data) const { aoti_torch_cuda_caching_allocator_raw_delete(data); }
  };

  Device device_;
  torch::stable::accelerator::DeviceGuard guard_;
  std::unique_ptr<void, Release> workspace_;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(warpgather, CUDA, library) {
  ms_deform_attn::implement<CudaBackend>(library);
  geometric_kernel_attn::implement<CudaBackend>(library);
  dcn::implement<CudaBackend>(library);
  deformable_aggregation::implement<CudaBackend>(library);
  lsh::implement<CudaBackend>(library);
  max_pool2d::implement<CudaBackend>(library);
}

}  // namespace warpgather::binding
