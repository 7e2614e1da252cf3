// How the two gather kernels load the value's rows.
//
// A subwarp (see subwarp.cuh) is one or more groups of `kLanes` lanes. A group goes through the
// samples that its lanes have staged. For each row, every lane loads its own vectors of channels.
#pragma once

#include "cuda/warp.cuh"
#include "sampling/attention/cuda/gather/subwarp.cuh"
#include "sampling/attention/cuda/specialization.cuh"

namespace warpgather::ms_deform_attn {

// A gather kernel's constants.
template <class Stored, int kWidthOf, int kLanesOf, int kVecsOf, class SamplerOf,
          Specialization kSpecOf>
struct Gather {
  using T = Stored;
  using Real = RealFor<T>;
  using Sampler = SamplerOf;
  static constexpr int kWidth = kWidthOf;       // Elements in a vector.
  static constexpr int kLanes = kLanesOf;       // In a group.
  static constexpr int kVecs = kVecsOf;         // That a lane reads of one row.
  static constexpr int kTaps = Sampler::kTaps;  // Rows in a sample.
  static constexpr Specialization kSpec = kSpecOf;
  static constexpr int kSliceChannels = kWidth * kLanes * kVecs;
  static constexpr int kMaxThreads = gather_threads_per_sm(kTaps);
  // A specialization has one slice. With single pixels, knowing that it is full gains 4%.
  static constexpr bool kFillsSlice = kSpec != Specialization::general && kTaps == 1;

  __device__ __forceinline__ static Problem known(const Problem& problem) {
    Problem result = specialized<kSpec, T, Sampler>(problem);
    if constexpr (kFillsSlice) result.channels = kSliceChannels;
    return result;
  }

  __device__ __forceinline__ static int end_of_slices(const Problem& problem) {
    return kSpec == Specialization::general ? problem.channels : kSliceChannels;
  }

  // Of a slice.
  __device__ __forceinline__ static int channel(int vec) {
    return (vec * kLanes + threadIdx.x % kLanes) * kWidth;
  }
};

// Negative where there is none.
template <int kTaps>
struct TapRows {
  int32_t at[kTaps];

  template <class Real>
  __device__ __forceinline__ static TapRows of(const LaneSample<Real>& sample) {
    TapRows rows;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      rows.at[tap] = corner_row_or_none(sample.cell, sample.level.width, tap);
    }
    return rows;
  }
};

// One lane's vectors of a slice of channels, in any pixel of one head.
template <class G>
class RowReader {
 public:
  using RowVec = Vec<typename G::T, G::kWidth>;

  __device__ __forceinline__ RowReader(const Problem& problem, const std::byte* values, int slice)
      : stride_(static_cast<int32_t>(problem.value.pixel_stride)) {
#pragma unroll
    for (int vec = 0; vec < G::kVecs; ++vec) {
      const int channel = slice + G::channel(vec);
      first_[vec] = values + channel * sizeof(typename G::T);
      rows_[vec] = channel < problem.channels ? 1U << 31 : 0;
      // Or the compiler tests the channel again for each row.
      if constexpr (!G::kFillsSlice) asm("" : "+r"(rows_[vec]));
    }
  }

  // Zeros, and no access, for a negative row or a vector past the last channel.
  __device__ __forceinline__ RowVec read(int32_t row, int vec) const {
    return load_row<RowVec>(first_[vec], row, stride_, static_cast<uint32_t>(row) < rows_[vec]);
  }

 private:
  const std::byte* first_[G::kVecs];
  uint32_t rows_[G::kVecs];
  int32_t stride_;
};

template <class G>
struct TapVecs {
  typename RowReader<G>::RowVec at[G::kTaps][G::kVecs];
};

// Calls `use(source, item, vecs)` for what each lane of the group has staged, which includes its
// `rows`. `kLoads` loads, for this sample and the next few, are in flight at once. `left` samples
// remain, for the whole warp alike, and the group's second half is skipped if none is there.
template <int kLoads, class G, class Item, class Use>
__device__ __forceinline__ void for_each_staged(const RowReader<G>& reader,
                                                const WarpStaging<Item, G::kLanes>& staging,
                                                int left, const Use& use) {
  constexpr int kSamplesInFlight = smaller((kLoads - 1) / (G::kTaps * G::kVecs) + 1, G::kLanes);
  Item items[G::kLanes];
  TapVecs<G> vecs[G::kLanes];
  const auto load = [&](int source) {
    items[source] = staging.read(source);
#pragma unroll
    for (int tap = 0; tap < G::kTaps; ++tap) {
#pragma unroll
      for (int vec = 0; vec < G::kVecs; ++vec) {
        vecs[source].at[tap][vec] = reader.read(items[source].rows.at[tap], vec);
      }
    }
  };
#pragma unroll
  for (int source = 0; source < kSamplesInFlight - 1; ++source) load(source);
#pragma unroll
  for (int source = 0; source < G::kLanes; ++source) {
    if (G::kTaps > 1 && 2 * source == G::kLanes && left <= source) return;
    if (source + kSamplesInFlight - 1 < G::kLanes) load(source + kSamplesInFlight - 1);
    __syncwarp();
    // The rest of a large item is read only now, to spare registers.
    use(source, sizeof(Item) > kVecBytes ? staging.read(source) : items[source], vecs[source]);
  }
}

// Calls `body.template operator()<G>()` with the Gather for a shape.
template <class Body>
void dispatch_gather(const Problem& problem, const GatherShape& shape, const Body& body) {
  using enum Specialization;
  const auto with_sampler = [&]<class T, class S>() {
    constexpr int kWidest = kVecBytes / sizeof(T);
    const auto run = [&]<int kWidth, int kLanes, int kVecs = 1>() {
      // Sharing spares code, but would cost vectors of corners up to 20% of their speed.
      using Shared = std::conditional_t<kWidth == 1 || S::kTaps == 1, SamplerWithTaps<S::kTaps>, S>;
      const auto run_as = [&]<Specialization kSpec>() {
        using Known = std::conditional_t<kSpec == general, Shared, S>;
        body.template operator()<Gather<T, kWidth, kLanes, kVecs, Known, kSpec>>();
      };
      if constexpr (kWidth > 1 && (kWidth == kWidest || std::is_same_v<S, BilinearSampler>)) {
        dispatch_specialization<S>(shape.spec, run_as);
      } else {
        run_as.template operator()<general>();
      }
    };
    if constexpr (!std::is_same_v<T, double>) {
      if (shape.width == kWidest) {
        if constexpr (S::kTaps > 1) {
          if constexpr (sizeof(T) == 2) {
            if (shape.lanes == 1) return run.template operator()<kWidest, 1>();
          }
          if (shape.lanes == 2) return run.template operator()<kWidest, 2>();
        }
        if (shape.lanes == 4) return run.template operator()<kWidest, 4>();
        if (shape.vecs == 2) return run.template operator()<kWidest, kMaxGroupLanes, 2>();
        return run.template operator()<kWidest, kMaxGroupLanes>();
      }
      if constexpr (sizeof(T) == 2) {
        if constexpr (S::kTaps > 1) {
          if (shape.width == 4 && shape.lanes == 4) return run.template operator()<4, 4>();
        }
        if (shape.width == 4) return run.template operator()<4, kMaxGroupLanes>();
      }
      if (shape.width == 2) return run.template operator()<2, kMaxGroupLanes>();
    }
    run.template operator()<1, kMaxGroupLanes>();
  };
  dispatch_float(problem.value_dtype, [&]<class T>() {
    problem.sampler.visit([&]<class S>(const S&) { with_sampler.template operator()<T, S>(); });
  });
}

}  // namespace warpgather::ms_deform_attn
