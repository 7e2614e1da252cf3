// How the two kernels that read the value get at its rows.
//
// A team (see cuda_team.cuh) is one or more groups of `kLanes` lanes. After each round a group
// visits its lanes' samples in turn, each lane reading its own packets of the samples' rows.
#pragma once

#include "common/cuda/exchange.cuh"
#include "ms_deform_attn/cuda_forms.cuh"
#include "ms_deform_attn/cuda_team.cuh"

namespace warpgather::ms_deform_attn {

// A gather kernel's constants.
template <class Stored, int kWidthOf, int kLanesOf, int kPacketsOf, int kTapsOf, Form kFormOf>
struct Gather {
  using T = Stored;
  using Real = RealFor<T>;
  static constexpr int kWidth = kWidthOf;      // Elements in a packet.
  static constexpr int kLanes = kLanesOf;      // In a group.
  static constexpr int kPackets = kPacketsOf;  // That a lane reads of one row.
  static constexpr int kTaps = kTapsOf;        // Rows in a sample.
  static constexpr Form kForm = kFormOf;
  static constexpr int kSliceChannels = kWidth * kLanes * kPackets;
  static constexpr int kMaxThreads = gather_threads_per_sm(kTaps);

  __device__ __forceinline__ static Problem known(const Problem& problem) {
    Problem result = in_form<kForm, T, kTaps>(problem);
    if constexpr (kForm != Form::general) result.channels = kSliceChannels;
    return result;
  }

  // Of a slice.
  __device__ __forceinline__ static int channel(int packet) {
    return (packet * kLanes + threadIdx.x % kLanes) * kWidth;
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

// One lane's packets of a slice of channels, in any pixel of one head.
template <class G>
class RowReader {
 public:
  using Piece = Packet<typename G::T, G::kWidth>;

  __device__ __forceinline__ RowReader(const Problem& problem, const std::byte* values, int slice)
      : stride_(static_cast<int32_t>(problem.value.pixel_stride)) {
#pragma unroll
    for (int packet = 0; packet < G::kPackets; ++packet) {
      const int channel = slice + G::channel(packet);
      first_[packet] = values + channel * sizeof(typename G::T);
      rows_[packet] = channel < problem.channels ? 1U << 31 : 0;
      // Or the compiler tests the channel again for each row.
      if constexpr (G::kForm == Form::general) asm("" : "+r"(rows_[packet]));
    }
  }

  // Zeros, and no access, for a negative row or a packet past the last channel.
  __device__ __forceinline__ Piece read(int32_t row, int packet) const {
    const std::byte* address = offset_by(first_[packet], row, stride_);
    Piece piece;
    if (static_cast<uint32_t>(row) < rows_[packet]) piece = Piece::read_now(address);
    return piece;
  }

 private:
  const std::byte* first_[G::kPackets];
  uint32_t rows_[G::kPackets];
  int32_t stride_;
};

template <class G>
struct TapPieces {
  typename RowReader<G>::Piece at[G::kTaps][G::kPackets];
};

// Calls `use(turn, item, pieces)` for what each lane of the group has posted, which includes its
// `rows`. `kLoads` loads, for this turn and the next few, are in flight at once.
template <int kLoads, class G, class Item, class Use>
__device__ __forceinline__ void for_each_turn(const RowReader<G>& reader,
                                              const Board<Item, G::kLanes>& board, const Use& use) {
  constexpr int kTurnsInFlight = kLoads / (G::kTaps * G::kPackets);
  Item items[G::kLanes];
  TapPieces<G> pieces[G::kLanes];
  const auto load = [&](int turn) {
    items[turn] = board.read(turn);
#pragma unroll
    for (int tap = 0; tap < G::kTaps; ++tap) {
#pragma unroll
      for (int packet = 0; packet < G::kPackets; ++packet) {
        pieces[turn].at[tap][packet] = reader.read(items[turn].rows.at[tap], packet);
      }
    }
  };
#pragma unroll
  for (int turn = 0; turn < kTurnsInFlight - 1; ++turn) load(turn);
#pragma unroll
  for (int turn = 0; turn < G::kLanes; ++turn) {
    if (turn + kTurnsInFlight - 1 < G::kLanes) load(turn + kTurnsInFlight - 1);
    __syncwarp();
    // The rest of a large item is read only now, to spare registers.
    use(turn, sizeof(Item) > kPacketBytes ? board.read(turn) : items[turn], pieces[turn]);
  }
}

// Calls `body.template operator()<G>()` with the Gather for a shape.
template <class Body>
void dispatch_gather(const Problem& problem, const GatherShape& shape, const Body& body) {
  const auto with_taps = [&]<class T, int kTaps>() {
    if constexpr (!std::is_same_v<T, double>) {
      const auto run = [&]<int kLanes, int kPackets>() {
        const auto run_as = [&]<Form kForm>() {
          body.template
          operator()<Gather<T, kPacketBytes / sizeof(T), kLanes, kPackets, kTaps, kForm>>();
        };
        if constexpr (kTaps == kCorners) {
          if (shape.form == Form::layer) return run_as.template operator()<Form::layer>();
        }
        if (shape.form == Form::plain) return run_as.template operator()<Form::plain>();
        run_as.template operator()<Form::general>();
      };
      if constexpr (kTaps == 1) {
        if (shape.packets == 2) return run.template operator()<kMaxGroupLanes, 2>();
      } else {
        if (shape.packets == 1 && shape.lanes == 2) return run.template operator()<2, 1>();
      }
      if (shape.packets == 1 && shape.lanes == 4) return run.template operator()<4, 1>();
      if (shape.packets == 1) return run.template operator()<kMaxGroupLanes, 1>();
    }
    body.template operator()<Gather<T, 1, kMaxGroupLanes, 1, kTaps, Form::general>>();
  };
  dispatch_float(problem.value_dtype, [&]<class T>() {
    if (problem.taps() == 1) return with_taps.template operator()<T, 1>();
    with_taps.template operator()<T, kCorners>();
  });
}

}  // namespace warpgather::ms_deform_attn
