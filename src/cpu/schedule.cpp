#include "cpu/schedule.h"

#include <algorithm>

namespace warpgather {
namespace {

void on_each_worker(const CpuContext& context, int workers, const std::function<void(int)>& task) {
  if (workers > 1 && context.parallel_for) return context.parallel_for(workers, task);
  for (int worker = 0; worker < workers; ++worker) task(worker);
}

}  // namespace

int workers_for(double work, int threads) {
  constexpr double kCostOfWaking = 1 << 16;
  constexpr int kMostWorkers = 4096;  // Each has scratch memory, whose sum must not overflow.
  return static_cast<int>(
      std::min<double>(std::min(threads, kMostWorkers), 1 + work / kCostOfWaking));
}

void run_jobs(const CpuContext& context, int workers, int64_t jobs,
              std::initializer_list<Phase> phases) {
  const auto for_each_round = [&](const auto& body) {
    for (const Phase& phase : phases) {
      for (int64_t round = 0; round < phase.rounds && phase.units > 0; ++round) body(phase, round);
    }
  };
  const int64_t jobs_each = jobs / workers;
  if (jobs_each > 0) {
    on_each_worker(context, workers, [&](int worker) {
      for (int64_t job = worker * jobs_each; job < (worker + 1) * jobs_each; ++job) {
        for_each_round([&](const Phase& phase, int64_t round) {
          phase.run({.worker = worker,
                     .slot = worker,
                     .is_slot_new = job == worker * jobs_each,
                     .job = job,
                     .first = 0,
                     .last = phase.units,
                     .round = round});
        });
      }
    });
  }

  if (jobs % workers == 0) return;
  for_each_round([&](const Phase& phase, int64_t round) {
    const int64_t units_left = jobs % workers * phase.units;
    on_each_worker(context, workers, [&](int worker) {
      const int64_t end = units_left * (worker + 1) / workers;
      for (int64_t unit = units_left * worker / workers; unit < end;) {
        const auto slot = static_cast<int>(unit / phase.units);
        const int64_t first = unit % phase.units;
        const int64_t last = std::min(phase.units, first + end - unit);
        phase.run({.worker = worker,
                   .slot = slot,
                   .is_slot_new = jobs_each == 0,
                   .job = jobs_each * workers + slot,
                   .first = first,
                   .last = last,
                   .round = round});
        unit += last - first;
      }
    });
  });
}

}  // namespace warpgather
