// Reads samples and writes their gradients, for any sampler, dtype and alignment. All threads take
// the same branches, which costs less than a kernel for each mix.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/vec.cuh"
#include "sampling/attention/frame.h"
#include "sampling/attention/problem.h"
#include "sampling/cuda/sample.cuh"
#include "sampling/samplers/pixel.h"

namespace warpgather::ms_deform_attn {

struct SampleId {
  int64_t query;  // Counted through the whole batch.
  int64_t query_head;
  int64_t index;

  __device__ __forceinline__ static SampleId of(const Problem& problem, int64_t query,
                                                uint32_t head, uint32_t sample) {
    const auto in = [&]<class Index>() -> SampleId {
      const Index query_head =
          static_cast<Index>(query) * static_cast<uint32_t>(problem.heads) + head;
      return {static_cast<Index>(query), query_head,
              query_head * static_cast<uint32_t>(problem.samples) + sample};
    };
    return problem.has_short_indices ? in.operator()<uint32_t>() : in.operator()<int64_t>();
  }
};

// `points` is the problem's.
__device__ __forceinline__ int level_of_sample(const Problem& problem, const Divisor& points,
                                               const Level* levels, int sample) {
  if (problem.has_even_levels) return points.quotient(sample);
  int first = 0;
  for (int last = problem.levels - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (levels[middle].sample_end <= sample) {
      first = middle + 1;
    } else {
      last = middle;
    }
  }
  return first;
}

// Turns the logits of one query head into weights.
template <class Real>
struct alignas(2 * sizeof(Real)) Softmax {
  Real largest;
  Real scale;

  __device__ __forceinline__ Real unscaled(Real logit) const {
    if constexpr (std::is_same_v<Real, float>) {
      return __expf(logit - largest);
    } else {
      return exp(logit - largest);
    }
  }

  __device__ __forceinline__ Real weight(Real logit) const { return unscaled(logit) * scale; }
};

template <class Real>
__device__ __forceinline__ Real read_weight(const Problem& problem, int64_t index) {
  Real weight;
  with_stored_type<Real>(problem.weights_dtype,
                         [&]<class T>() { weight = read_element<T>(problem.weights, index); });
  return weight;
}

template <class Real>
__device__ __forceinline__ Pair<Real> read_location(const Problem& problem, int64_t index) {
  return read_pair<Real>(problem.locations, problem.locations_dtype, index);
}

template <class Real>
__device__ __forceinline__ Frame<Real> read_frame(const Problem& problem, int64_t query,
                                                  int level_index, const Level& level) {
  return frame_of(problem.references, query, level_index,
                  reciprocal(static_cast<Real>(level.width)),
                  reciprocal(static_cast<Real>(level.height)));
}

// Each branch holds the loads of all samples, so that they are in flight together.
template <class Real, int kCount>
__device__ __forceinline__ void read_floats(const Problem& problem, const SampleId (&ids)[kCount],
                                            Pair<Real> (&locations)[kCount],
                                            Sample<Real> (&samples)[kCount]) {
  if (problem.has_aligned_pairs && problem.weights_dtype == problem.locations_dtype) {
    return with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const auto pair =
            Vec<T, 2>::read(static_cast<const T*>(problem.locations) + 2 * ids[i].index);
        locations[i] = {pair[0], pair[1]};
        samples[i].weight = read_element<T>(problem.weights, ids[i].index);
      }
    });
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) locations[i] = read_location<Real>(problem, ids[i].index);
#pragma unroll
  for (int i = 0; i < kCount; ++i) samples[i].weight = read_weight<Real>(problem, ids[i].index);
}

// The weights are as stored, before any softmax.
template <class Real, int kCount>
__device__ __forceinline__ void read_bilinear(const Problem& problem, const SampleId (&ids)[kCount],
                                              int level_index, const Level& level,
                                              Sample<Real> (&samples)[kCount]) {
  Pair<Real> locations[kCount];
  read_floats(problem, ids, locations, samples);
  if (problem.references.exist) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Frame<Real> frame = read_frame<Real>(problem, ids[i].query, level_index, level);
      locations[i] = {frame.x.location(locations[i].x), frame.y.location(locations[i].y)};
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    samples[i].cell =
        locate(locations[i].x, locations[i].y, level.height, level.width, level.start);
  }
}

// Likewise for the samplers that take one pixel. `level_of(i)` gives a sample's level.
template <class Real, int kCount, class LevelOf>
__device__ __forceinline__ void read_pixels(const Problem& problem, const SampleId (&ids)[kCount],
                                            const LevelOf& level_of,
                                            Sample<Real> (&samples)[kCount]) {
  Pair<int32_t> pixels[kCount];
  const auto read_integers = [&]<class Int, class Both>() {
    const auto* numbers = static_cast<const Int*>(problem.locations);
    with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        samples[i].weight = read_element<T>(problem.weights, ids[i].index);
      }
    });
    Both pairs[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Int* pair = numbers + 2 * ids[i].index;
      pairs[i] = problem.has_aligned_pairs ? __ldg(reinterpret_cast<const Both*>(pair))
                                           : Both{__ldg(pair), __ldg(pair + 1)};
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      pixels[i] = {whole_coordinate(pairs[i].x), whole_coordinate(pairs[i].y)};
    }
  };
  if (problem.locations_dtype == DType::int64) {
    read_integers.template operator()<long long, longlong2>();
  } else if (problem.locations_dtype == DType::int32) {
    read_integers.template operator()<int, int2>();
  } else {
    Pair<Real> locations[kCount];
    read_floats(problem, ids, locations, samples);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto [u, v] = locations[i];
      const Level level = level_of(i);
      pixels[i] = problem.sampler == Sampler::pixel
                      ? Pair<int32_t>{whole_coordinate(u), whole_coordinate(v)}
                      : Pair<int32_t>{discrete_coordinate(u, level.width),
                                      discrete_coordinate(v, level.height)};
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Level level = level_of(i);
    samples[i].cell =
        locate_pixel<Real>(pixels[i].x, pixels[i].y, level.height, level.width, level.start);
  }
}

// A sample in the plain specialization, as it is stored. It can be read long before it is located.
template <int kTaps>
struct PlainSample {
  using Location = std::conditional_t<kTaps == 1, longlong2, float2>;

  Location location;
  float weight;

  // Plain loads: see Vec::read_now.
  __device__ __forceinline__ void read(const Problem& problem, SampleId id) {
    const Location* locations = static_cast<const Location*>(problem.locations);
    const float* weights = static_cast<const float*>(problem.weights);
    __builtin_assume(__isGlobal(locations));
    __builtin_assume(__isGlobal(weights));
    location = locations[id.index];
    weight = weights[id.index];
  }

  __device__ __forceinline__ Sample<float> on(const Level& level) const {
    if constexpr (kTaps == 1) {
      return {locate_pixel<float>(whole_coordinate(location.x), whole_coordinate(location.y),
                                  level.height, level.width, level.start),
              weight};
    } else {
      return {locate(location.x, location.y, level.height, level.width, level.start), weight};
    }
  }
};

// One of a level's points, of a query that is counted through the whole batch.
struct LevelPoint {
  int64_t query;
  int point;
};

// For a scatter, whose samples come from many queries; `softmax_stats` is what the sample-gradient
// kernel left for each. A point that only other levels have is skipped.
template <class Real, int kCount>
__device__ __forceinline__ void read_level_samples(const Problem& problem,
                                                   const void* softmax_stats, const Level* levels,
                                                   int level_index, int head,
                                                   const LevelPoint (&points)[kCount],
                                                   Sample<Real> (&samples)[kCount]) {
  const Level level = levels[level_index];
  const SampleRange range = samples_on(levels, level_index);
  const auto exists = [&](int i) {
    return problem.has_even_levels || points[i].point < range.count;
  };
  SampleId ids[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    ids[i] =
        SampleId::of(problem, points[i].query, head, exists(i) ? range.first + points[i].point : 0);
  }
  if (problem.taps() == kCorners) {
    read_bilinear(problem, ids, level_index, level, samples);
  } else {
    read_pixels(problem, ids, [&](int) { return level; }, samples);
  }
  if (problem.softmax) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      // Not read-only: the sample-gradient kernel may have been running when this kernel started.
      const auto stats = Vec<Real, 2>::read_now(static_cast<const Softmax<Real>*>(softmax_stats) +
                                                ids[i].query_head);
      samples[i].weight = Softmax<Real>{stats[0], stats[1]}.weight(samples[i].weight);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!exists(i)) samples[i].cell.inside = 0;
  }
}

// One of 2^`parts_log2` parts of a query head's samples.
__device__ __forceinline__ void prefetch_samples(const Problem& problem, int64_t query_head,
                                                 int part, int parts_log2) {
  const auto samples = static_cast<uint32_t>(problem.samples);
  int64_t index = query_head * samples + (samples * part >> parts_log2);
  if (problem.has_short_indices) index = static_cast<uint32_t>(index);
  prefetch(static_cast<const std::byte*>(problem.locations) + index * problem.location_bytes);
  prefetch(static_cast<const std::byte*>(problem.weights) + index * problem.weight_bytes);
}

template <class Real>
__device__ __forceinline__ void write_weight_gradient(const Problem& problem, void* gradients,
                                                      int64_t index, Real gradient) {
  with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
    static_cast<T*>(gradients)[index] = narrow<T>(gradient);
  });
}

// `gradients.reference_points` takes each sample's terms: see sum_reference_terms.
template <class Real>
__device__ __forceinline__ void write_location_gradient(const Problem& problem,
                                                        const Gradients& gradients, SampleId id,
                                                        int level_index, const Level& level, Real u,
                                                        Real v, bool counts) {
  if (problem.references.exist) {
    if (gradients.reference_points != nullptr) {
      const Pair<Real> offset = read_location<Real>(problem, id.index);
      write_reference_terms(
          problem.references, u, v, offset.x, offset.y, counts,
          static_cast<Real*>(gradients.reference_points) + id.index * problem.references.numbers);
    }
    const Frame<Real> frame = read_frame<Real>(problem, id.query, level_index, level);
    u = counts ? u * frame.x.scale : 0;
    v = counts ? v * frame.y.scale : 0;
  }
  if (gradients.locations == nullptr) return;
  with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
    T* location = static_cast<T*>(gradients.locations) + 2 * id.index;
    if (problem.has_aligned_pairs) {
      Vec<T, 2>::write(location, {u, v});
    } else {
      location[0] = narrow<T>(u);
      location[1] = narrow<T>(v);
    }
  });
}

}  // namespace warpgather::ms_deform_attn
