// A thread takes tiles of channels and pixels. It turns a tile into a buffer that stays in L1, and
// writes whole lines from there: a map's planes often fall into the same set of the cache.
#include "glue/map_copy.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/inline.h"
#include "cpu/schedule.h"

namespace warpgather::glue {
namespace {

constexpr int64_t kTileBytes = 256;  // Along either side.
constexpr int kVectorBytes = 16;     // Wider vectors gain nothing on memory.

// The tile as the target has it: `lines` lines of `length` elements.
template <class Bits>
struct Tile {
  const Bits* source;
  Bits* target;
  int64_t lines;
  int64_t length;
  int64_t source_line;  // Strides, as are the rest.
  int64_t source_element;
  int64_t target_line;
  int64_t target_element;
};

template <class Bits>
struct Square {
  static constexpr int kSide = kVectorBytes / sizeof(Bits);
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef Bits Vector __attribute__((vector_size(kVectorBytes)));

  template <int kHalf, int... kLane>
  static Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (kLane % 2 * kSide + kLane / 2 + kHalf * kSide / 2)...);
#else
    return __builtin_shuffle(a, b, Vector{(kLane % 2 * kSide + kLane / 2 + kHalf * kSide / 2)...});
#endif
  }

  static void transpose(const Bits* source, int64_t source_stride, Bits* target,
                        int64_t target_stride) {
    constexpr std::make_integer_sequence<int, kSide> kLanes;
    Vector rows[kSide];
    for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], source + i * source_stride, kVectorBytes);
    for (int round = 1; round < kSide; round *= 2) {
      Vector zipped[kSide];
      for (int i = 0; i < kSide; i += 2) {
        zipped[i] = zip<0>(rows[i / 2], rows[(i + kSide) / 2], kLanes);
        zipped[i + 1] = zip<1>(rows[i / 2], rows[(i + kSide) / 2], kLanes);
      }
      for (int i = 0; i < kSide; ++i) rows[i] = zipped[i];
    }
    for (int i = 0; i < kSide; ++i) std::memcpy(target + i * target_stride, &rows[i], kVectorBytes);
  }
};

template <class Bits>
void copy_tile(const Tile<Bits>& tile) {
  constexpr int64_t kSide = kTileBytes / sizeof(Bits);
  constexpr int64_t kStep = Square<Bits>::kSide;
  const bool are_lines_dense = tile.target_element == 1;
  const bool is_turned = are_lines_dense && tile.source_line == 1 && tile.source_element != 1;
  const int64_t lines = is_turned ? tile.lines / kStep * kStep : 0;
  const int64_t length = tile.length / kStep * kStep;
  Bits turned[kSide * kSide];
  for (int64_t element = 0; element < length; element += kStep) {
    for (int64_t line = 0; line < lines; line += kStep) {
      Square<Bits>::transpose(tile.source + element * tile.source_element + line,
                              tile.source_element, turned + line * kSide + element, kSide);
    }
  }
  for (int64_t line = 0; line < tile.lines; ++line) {
    const Bits* source = tile.source + line * tile.source_line;
    Bits* target = tile.target + line * tile.target_line;
    int64_t done = 0;
    if (line < lines) {
      std::memcpy(target, turned + line * kSide, (done = length) * sizeof(Bits));
    } else if (are_lines_dense && tile.source_element == 1) {
      std::memcpy(target, source, (done = tile.length) * sizeof(Bits));
    }
    for (; done < tile.length; ++done) {
      target[done * tile.target_element] = source[done * tile.source_element];
    }
  }
}

// A strip is a tile's pixels of one camera, with all their channels.
template <class Bits>
void copy_strip(const MapCopy& copy, int64_t map, int64_t first_pixel) {
  constexpr int64_t kSide = kTileBytes / sizeof(Bits);
  const auto& [source, target, images, cameras, channels, pixels] = copy;
  const bool are_both_rows = source.channel == 1 && target.channel == 1;
  const int64_t step = are_both_rows ? channels : kSide;
  for (int64_t first = 0; first < channels; first += step) {
    const auto corner = [&](const MapView& view) {
      return static_cast<Bits*>(view.data) + map / copy.cameras * view.image +
             map % copy.cameras * view.camera + first * view.channel + first_pixel * view.pixel;
    };
    Tile<Bits> tile{.source = corner(source),
                    .target = corner(target),
                    .lines = std::min(kSide, pixels - first_pixel),
                    .length = std::min(step, channels - first),
                    .source_line = source.pixel,
                    .source_element = source.channel,
                    .target_line = target.pixel,
                    .target_element = target.channel};
    if (target.channel != 1) {
      std::swap(tile.lines, tile.length);
      std::swap(tile.source_line, tile.source_element);
      std::swap(tile.target_line, tile.target_element);
    }
    copy_tile(tile);
  }
}

}  // namespace

void copy_maps(std::span<const MapCopy> copies, int element_bytes, const CpuContext& context) {
  const int64_t side = kTileBytes / element_bytes;
  for (const MapCopy& copy : copies) {
    const int64_t strips = ceil_div(copy.pixels, side);
    const int64_t maps = copy.images * copy.cameras;
    const auto copy_strips = [&](const Share& share) {
      dispatch_bits(element_bytes, [&]<class Bits>() {
        for (int64_t strip = share.first; strip < share.last; ++strip) {
          copy_strip<Bits>(copy, strip / strips, strip % strips * side);
        }
      });
    };
    const double work = 4 * static_cast<double>(maps * copy.channels * copy.pixels);
    run_jobs(context, workers_for(work, context.threads), 1, {{maps * strips, copy_strips}});
  }
}

}  // namespace warpgather::glue
