// The CUDA kernels, on the inputs' device and PyTorch's current stream there.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "ms_deform_attn.h"

namespace warpgather::binding {
namespace {

struct CudaBackend {
  explicit CudaBackend(Device device, bool repeatable = false)
      : guard(device.ordinal), context{.repeatable = repeatable} {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device.ordinal, &stream));
    context.stream = static_cast<CUstream_st*>(stream);
  }

  torch::stable::accelerator::DeviceGuard guard;
  CudaContext context;
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(warpgather, CompositeExplicitAutograd, library) {
  library.impl("_cuda_build", TORCH_BOX(&cuda_build));
}

STABLE_TORCH_LIBRARY_IMPL(warpgather, CUDA, library) {
  msda::implement<CudaBackend>(library);
}

}  // namespace warpgather::binding
