#include "glue/masked_rows.h"

#include <cstring>

#include "cpu/schedule.h"

namespace warpgather::glue {

void run(const MaskedRows& rows, const CpuContext& context) {
  const auto clear = [&](const Share& share) {
    for (int64_t row = share.first; row < share.last; ++row) {
      if ((rows.mask[row] != 0) == rows.marks_padding) {
        std::memset(rows.data + row * rows.row_bytes, 0, rows.row_bytes);
      }
    }
  };
  // As if one row in four were padding.
  const double work = static_cast<double>(rows.rows * rows.row_bytes) / 16;
  run_jobs(context, workers_for(work, context.threads), 1, {{rows.rows, clear}});
}

}  // namespace warpgather::glue
