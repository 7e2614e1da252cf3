// The kernels around the operators, for the Python package alone. It has checked their arguments,
// and passes the structs of src/glue as they are. `context` is on CUDA if `is_cuda` is not 0.
#include "../c/passes.h"
#include "glue/anchor_softmax.h"
#include "glue/column_sums.h"
#include "glue/map_copy.h"
#include "glue/masked_rows.h"

namespace {

using namespace warpgather;

template <class Run>
warpgather_status run_in(const warpgather_context* context, int32_t is_cuda, const Run& run) {
  return c::guarded("warpgather", [&](const c::Call& call) {
    c::size_or_run(
        call, is_cuda != 0 ? Device{0} : Device{}, context, nullptr,
        [](const auto& /*core*/) { return size_t{0}; },
        [&](Workspace /*none*/, const auto& core) { run(core); });
  });
}

}  // namespace

extern "C" {

warpgather_status warpgather_host_copy_maps(const glue::MapCopy* copies, int32_t count,
                                            int32_t element_bytes,
                                            const warpgather_context* context, int32_t is_cuda) {
  return run_in(context, is_cuda, [&](const auto& core) {
    glue::copy_maps({copies, static_cast<size_t>(count)}, element_bytes, core);
  });
}

warpgather_status warpgather_host_anchor_softmax(const glue::AnchorSoftmax* softmax,
                                                 const warpgather_context* context,
                                                 int32_t is_cuda) {
  return run_in(context, is_cuda, [&](const auto& core) { glue::run(*softmax, core); });
}

warpgather_status warpgather_host_mask_rows(const glue::MaskedRows* rows,
                                            const warpgather_context* context, int32_t is_cuda) {
  return run_in(context, is_cuda, [&](const auto& core) { glue::run(*rows, core); });
}

#ifdef WARPGATHER_HAS_CUDA
warpgather_status warpgather_host_column_sums(const glue::ColumnSums* sums,
                                              const warpgather_context* context,
                                              int32_t /*is_cuda*/) {
  return c::guarded("warpgather", [&](const c::Call& /*call*/) {
    glue::run(*sums, {.stream = static_cast<CUstream_st*>(context->stream)});
  });
}
#endif
}
