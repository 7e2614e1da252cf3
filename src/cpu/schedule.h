// Shares independent jobs, such as the (batch, head) pairs of attention, among the caller's
// threads.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>

#include "warpgather/context.h"

namespace warpgather {

// A part of one phase of one job.
struct Share {
  int worker;  // No two shares with the same worker run at once.
  int slot;    // The same in all phases of a job, and no other job's meanwhile; below the number
               // of workers and of jobs. It says which buffer carries the job between phases.
  bool is_slot_new;  // No earlier job has had it.
  int64_t job;
  int64_t first;  // The phase's units from `first` up to `last`.
  int64_t last;
  int64_t round;
};

struct Phase {
  int64_t units;  // They may run in any order, or together.
  std::function<void(const Share&)> run;
  int64_t rounds = 1;  // All units run in each, and a round ends before the next begins.
};

// How many of the threads are worth waking for about so many multiply-adds.
int workers_for(double work, int threads);

// Runs the phases of each job in order. Workers take whole jobs while there are enough for all,
// which needs no barrier and keeps a job in one core's cache; they split the rest by units.
void run_jobs(const CpuContext& context, int workers, int64_t jobs,
              std::initializer_list<Phase> phases);

}  // namespace warpgather
