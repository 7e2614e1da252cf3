// Reads samples and writes their gradients, for any sampler, dtype and alignment. All threads take
// the same branches, which costs less than a kernel for each mix.
#pragma once

#include "core/divisor.h"
#include "cuda/vec.cuh"
#include "sampling/attention/frame.h"
#include "sampling/attention/problem.h"
#include "sampling/cuda/sample.cuh"

namespace warpgather::ms_deform_attn {

struct SampleId {
  int64_t query;  // Counted through the whole batch.
  int64_t query_head;
  int64_t index;  // Among all samples.
  // Where its numbers are in the inputs, and then in their gradients, in elements.
  int64_t location;
  int64_t weight;
  int64_t location_gradient;
  int64_t weight_gradient;

  __device__ __forceinline__ static SampleId of(const Problem& problem, int64_t query,
                                                uint32_t head, uint32_t sample) {
    const auto in = [&]<class Index>() -> SampleId {
      const Index query_head =
          static_cast<Index>(query) * static_cast<uint32_t>(problem.heads) + head;
      const Index index = query_head * static_cast<uint32_t>(problem.samples) + sample;
      const auto own_query = static_cast<Index>(query);
      if (!problem.references.exist) {
        const int64_t location = 2 * int64_t{index};
        return {own_query, query_head, index, location, index, location, index};
      }
      const Index packed = own_query * problem.references.packed_weights;
      const Index location = 2 * index + packed;
      const Index weight = index + 2 * packed;
      return {own_query, query_head, index, location, weight, location, weight};
    };
    SampleId id = problem.has_short_indices ? in.operator()<uint32_t>() : in.operator()<int64_t>();
    if (!problem.has_dense_samples) {
      const auto first = [&](SampleStrides strides) {
        return query * strides.query + head * strides.head;
      };
      id.location = first(problem.location_strides) + 2 * sample;
      id.weight = first(problem.weight_strides) + sample;
    }
    return id;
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
__device__ __forceinline__ Real read_weight(const Problem& problem, const SampleId& id) {
  Real weight;
  with_stored_type<Real>(problem.weights_dtype,
                         [&]<class T>() { weight = read_element<T>(problem.weights, id.weight); });
  return weight;
}

template <class Real>
__device__ __forceinline__ Pair<Real> read_location(const Problem& problem, const SampleId& id) {
  Pair<Real> location;
  with_stored_type<Real>(problem.locations_dtype, [&]<class T>() {
    location = read_pair<T>(static_cast<const T*>(problem.locations) + id.location, 0);
  });
  return location;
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
            Vec<T, 2>::read(static_cast<const T*>(problem.locations) + ids[i].location);
        locations[i] = {pair[0], pair[1]};
        samples[i].weight = read_element<T>(problem.weights, ids[i].weight);
      }
    });
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) locations[i] = read_location<Real>(problem, ids[i]);
#pragma unroll
  for (int i = 0; i < kCount; ++i) samples[i].weight = read_weight<Real>(problem, ids[i]);
}

template <class Int, class Real, int kCount>
__device__ __forceinline__ void read_integers(const Problem& problem, const SampleId (&ids)[kCount],
                                              Pair<int32_t> (&pixels)[kCount],
                                              Sample<Real> (&samples)[kCount]) {
  using Both = std::conditional_t<sizeof(Int) == sizeof(int), int2, longlong2>;
  with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      samples[i].weight = read_element<T>(problem.weights, ids[i].weight);
  });
  Both pairs[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const Int* pair = static_cast<const Int*>(problem.locations) + ids[i].location;
    pairs[i] = problem.has_aligned_pairs ? __ldg(reinterpret_cast<const Both*>(pair))
                                         : Both{__ldg(pair), __ldg(pair + 1)};
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    pixels[i] = {whole_coordinate(pairs[i].x), whole_coordinate(pairs[i].y)};
  }
}

// `site_of(i)` gives a sample's Site. With reference points, all are on the level `level_index`.
// The weights are as stored, before any softmax.
template <class KnownSampler, class Real, int kCount, class SiteOf>
__device__ __forceinline__ void read_samples(const Problem& problem, const SampleId (&ids)[kCount],
                                             int level_index, const SiteOf& site_of,
                                             Sample<Real> (&samples)[kCount]) {
  const auto locate = [&](const auto& sampler, const auto& locations) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      samples[i].cell = sampler.template locate<Real>(locations[i].x, locations[i].y, site_of(i));
    }
  };
  if (problem.has_integer_locations) {
    Pair<int32_t> pixels[kCount];
    if (problem.locations_dtype == DType::int64) {
      read_integers<long long>(problem, ids, pixels, samples);
    } else {
      read_integers<int>(problem, ids, pixels, samples);
    }
    return problem.sampler.visit<KnownSampler>([&]<class S>(const S& sampler) {
      if constexpr (S::kTakesIntegers) {
        locate(sampler, pixels);
      } else {
        __builtin_unreachable();
      }
    });
  }
  Pair<Real> locations[kCount];
  read_floats(problem, ids, locations, samples);
  if (problem.references.exist) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Frame<Real> frame =
          read_frame<Real>(problem, ids[i].query, level_index, site_of(i).level);
      locations[i] = {frame.x.location(locations[i].x), frame.y.location(locations[i].y)};
    }
  }
  problem.sampler.visit<KnownSampler>([&](const auto& sampler) { locate(sampler, locations); });
}

// Pixels in a unit of location, for a sampler of corners.
template <class KnownSampler, class Real>
__device__ __forceinline__ Pair<Real> location_scale(const Problem& problem, const Level& level) {
  Pair<Real> scale;
  problem.sampler.visit<KnownSampler>(
      [&](const auto& sampler) { scale = sampler.template scale<Real>(level); });
  return scale;
}

// A sample in the plain specialization, as it is stored. It can be read long before it is located.
template <class Sampler>
struct PlainSample {
  using Location = std::conditional_t<std::is_same_v<typename Sampler::UsualCoordinate, int64_t>,
                                      longlong2, float2>;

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

  __device__ __forceinline__ Sample<float> at(const Problem& problem, const Site& site) const {
    return {problem.sampler.as<Sampler>().template locate<float>(location.x, location.y, site),
            weight};
  }
};

// One of a level's points, of one of an image's queries.
struct LevelPoint {
  int query;
  int point;
};

// For a scatter, whose samples come from many queries; `softmax_stats` is what the sample-gradient
// kernel left for each. A point that only other levels have is skipped.
template <class KnownSampler, class Real, int kCount>
__device__ __forceinline__ void read_level_samples(const Problem& problem,
                                                   const void* softmax_stats, const Level* levels,
                                                   int level_index, int64_t image, int head,
                                                   const LevelPoint (&points)[kCount],
                                                   Sample<Real> (&samples)[kCount]) {
  const Level level = levels[level_index];
  const SampleRange range = samples_on(levels, level_index);
  const auto exists = [&](int i) {
    return problem.has_even_levels || points[i].point < range.count;
  };
  const auto site_of = [&](int i) {
    return Site{level, points[i].query, exists(i) ? range.first + points[i].point : 0};
  };
  SampleId ids[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    ids[i] =
        SampleId::of(problem, image * problem.queries + points[i].query, head, site_of(i).sample);
  }
  read_samples<KnownSampler>(problem, ids, level_index, site_of, samples);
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
__device__ __forceinline__ void prefetch_samples(const Problem& problem, int64_t query,
                                                 uint32_t head, int part, int parts_log2) {
  const auto samples = static_cast<uint32_t>(problem.samples);
  const SampleId id = SampleId::of(problem, query, head, samples * part >> parts_log2);
  prefetch(static_cast<const std::byte*>(problem.locations) +
           id.location * (problem.location_bytes >> 1));
  prefetch(static_cast<const std::byte*>(problem.weights) + id.weight * problem.weight_bytes);
}

template <class Real>
__device__ __forceinline__ void write_weight_gradient(const Problem& problem, void* gradients,
                                                      const SampleId& id, Real gradient) {
  with_stored_type<Real>(problem.weights_dtype, [&]<class T>() {
    static_cast<T*>(gradients)[id.weight_gradient] = narrow<T>(gradient);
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
      const Pair<Real> offset = read_location<Real>(problem, id);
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
    T* location = static_cast<T*>(gradients.locations) + id.location_gradient;
    if (problem.has_aligned_pairs) {
      Vec<T, 2>::write(location, {u, v});
    } else {
      location[0] = narrow<T>(u);
      location[1] = narrow<T>(v);
    }
  });
}

}  // namespace warpgather::ms_deform_attn
