// What a block of the patch kernel holds in shared memory, and which thread has which sample.
#pragma once

#include "sampling/attention/cuda/kernels.cuh"
#include "sampling/attention/cuda/patches/products.cuh"
#include "sampling/attention/cuda/samples.cuh"

namespace warpgather::ms_deform_attn {

struct PatchParams {
  Problem problem;
  LevelSource levels;
  QueryOrder order;
  const void* grad_output;
  float* sums;
  Gradients gradients;
  PatchShape shape;
  PatchLayout layout;
  int round_queries;
  Divisor samples;
  Divisor points;
  // A block's index is made of these, the fastest-varying first.
  Divisor inner_heads;
  Divisor tiles;
  Divisor outer_heads;
};

inline constexpr uint32_t kPlaceStep = 8;

// The records of one patch, which end where the next run's begin.
struct alignas(4) PatchRun {
  uint16_t first;
  uint16_t patch;  // Counted through all levels.
};

// A tile is some queries of one head, each in a slot. A thread has the same sample of every
// `round_queries`-th slot, so adjacent threads have adjacent samples.
template <class Stored, int kChannels, class SamplerOf, Specialization kSpec>
class PatchTile {
 public:
  using T = Stored;
  using Sampler = SamplerOf;
  using Quarter = RowQuarter<T, kChannels>;
  using Products = warpgather::Products<T, kChannels>;
  // In a Batch: as many as there are registers for.
  static constexpr int kAtOnce = kSpec == Specialization::general ? 3 : kPatchRounds;

  // Made by the whole block.
  __device__ __forceinline__ PatchTile(const PatchParams& all, const Problem& known, void* shared)
      : params(all), problem(known), shared_(static_cast<std::byte*>(shared)) {
    image_ = blockIdx.x;
    head_ = params.inner_heads.take_remainder(image_);
    const int first = params.tiles.take_remainder(image_) * params.shape.tile_queries;
    head_ += params.outer_heads.take_remainder(image_) * params.inner_heads.value();
    slots = min(params.shape.tile_queries, problem.queries - first);
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots; slot += kPatchThreads) {
      queries()[slot] = params.order.query_at(image_, first + slot);
    }
    levels = stage_levels_or_exit<true>(params.levels);
  }

  // Sorted by patch. Until the samples have their places, the patches' counts are here instead.
  __device__ __forceinline__ PatchRecord* records() const { return at<PatchRecord>(0); }
  __device__ __forceinline__ uint32_t* counts() const { return at<uint32_t>(0); }
  // Each record's slot.
  __device__ __forceinline__ uint16_t* sources() const { return at<uint16_t>(layout().sources); }
  // Under a softmax, a number for each sample is here before the runs, and another after them.
  __device__ __forceinline__ PatchRun* runs() const { return at<PatchRun>(layout().runs); }
  __device__ __forceinline__ float* numbers() const { return at<float>(layout().runs); }
  // The lone samples' records follow those of the runs, and so do their patches.
  __device__ __forceinline__ uint16_t& lone_patch(int place) const {
    return runs()[place + 1].patch;
  }
  // For each sample, its record's place times kPlaceStep, plus CellTag::kMirrored of its tag.
  __device__ __forceinline__ uint16_t* places() const { return at<uint16_t>(layout().places); }
  // For each slot.
  __device__ __forceinline__ Quarter* gradients() const { return at<Quarter>(layout().gradients); }
  __device__ __forceinline__ int* queries() const { return at<int>(layout().queries); }
  __device__ __forceinline__ Softmax<float>* softmaxes() const {
    return at<Softmax<float>>(layout().softmaxes);
  }
  __device__ __forceinline__ float* means() const { return at<float>(layout().means); }

  // A thread's samples.
  struct Own {
    int first_slot;  // Past the last for a thread that has none.
    int number;
    int level_index;
    Level level;
  };

  __device__ __forceinline__ Own own() const {
    int slot = kept(threadIdx.x);  // Or these would stay in registers through the products.
    const int number = params.samples.take_remainder(slot);
    const int level_index = level_of_sample(problem, params.points, levels, number);
    return {slot < params.round_queries ? slot : slots, number, level_index, levels[level_index]};
  }

  __device__ __forceinline__ int slot_in(const Own& own, int round) const {
    return own.first_slot + round * params.round_queries;
  }
  __device__ __forceinline__ bool has_round(int round) const {
    return round * params.round_queries < slots;
  }
  // Among the tile's samples, in the order of the inputs.
  __device__ __forceinline__ int position_in(int round) const {
    return threadIdx.x + round * params.round_queries * problem.samples;
  }

  __device__ __forceinline__ SampleId id_of(int query, int number) const {
    return SampleId::of(problem, int64_t{image_} * problem.queries + query, head_, number);
  }

  __device__ __forceinline__ const T* gradient_row(int slot) const {
    return static_cast<const T*>(params.grad_output) +
           id_of(queries()[slot], 0).query_head * problem.channels;
  }

  // Some of the thread's samples, whose loads are in flight together. Past the tile's end, they are
  // those of its last query.
  template <int kCount>
  class Batch {
    static constexpr bool kIsPlain = kSpec == Specialization::plain;

   public:
    __device__ __forceinline__ Batch(const PatchTile& tile, const Own& own, int first_round)
        : tile_(tile), own_(own) {
      SampleId ids[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        queries_[i] = tile.queries()[min(tile.slot_in(own, first_round + i), tile.slots - 1)];
        ids[i] = id(i);
        if constexpr (kIsPlain) samples_[i].read(tile.problem, ids[i]);
      }
      if constexpr (!kIsPlain) {
        read_samples<Sampler>(
            tile.problem, ids, own.level_index, [&](int i) { return site(i); }, samples_);
#pragma unroll
        for (auto& [_, weight] : samples_) weight = __uint_as_float(kept(__float_as_uint(weight)));
      }
    }

    __device__ __forceinline__ SampleId id(int i) const {
      return tile_.id_of(queries_[i], own_.number);
    }

    // Before any softmax.
    __device__ __forceinline__ Sample<float> operator[](int i) const {
      if constexpr (kIsPlain) {
        return samples_[i].at(tile_.problem, site(i));
      } else {
        return samples_[i];
      }
    }

   private:
    __device__ __forceinline__ Site site(int i) const {
      return {own_.level, queries_[i], own_.number};
    }

    const PatchTile& tile_;
    const Own& own_;
    int queries_[kCount];
    std::conditional_t<kIsPlain, PlainSample<Sampler>, Sample<float>> samples_[kCount];
  };

  __device__ __forceinline__ float weight_of(int slot, float stored) const {
    return problem.softmax ? softmaxes()[slot].weight(stored) : stored;
  }

  // Calls `body(number)` on a slot's numbers. Each slot starts at another, and so in another bank.
  template <class Body>
  __device__ __forceinline__ void for_each_number(int slot, const Body& body) const {
    const float* own = numbers() + slot * problem.samples;
    // By the query, so that a sum does not depend on the order of the queries.
    int query = queries()[slot];
    int sample = params.samples.take_remainder(query);
#pragma unroll 4
    for (int i = 0; i < problem.samples; ++i) {
      body(own[sample]);
      sample = sample + 1 == problem.samples ? 0 : sample + 1;
    }
  }

  __device__ __forceinline__ PatchTables tables() const {
    const int row_elements = problem.heads * problem.channels;
    return {.values = problem.head_values(image_, head_),
            .value_stride = static_cast<int32_t>(problem.value.pixel_stride),
            .sums = params.sums + int64_t{image_} * problem.pixels * row_elements +
                    head_ * problem.channels,
            .sum_stride = static_cast<int32_t>(row_elements * sizeof(float)),
            .channels = problem.channels,
            .reads_halves = kSpec == Specialization::general && params.shape.reads_halves};
  }

  const PatchParams& params;
  const Problem& problem;
  const Level* levels;
  int slots;

 private:
  __device__ __forceinline__ const PatchLayout& layout() const { return params.layout; }

  template <class Item>
  __device__ __forceinline__ Item* at(int offset) const {
    return reinterpret_cast<Item*>(shared_ + offset);
  }

  std::byte* shared_;
  int image_;
  int head_;
};

}  // namespace warpgather::ms_deform_attn
