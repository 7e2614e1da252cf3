// The C interface gives the bits of the C++ one, and turns every failure into a status.
#include "warpgather/c_api.h"

#include <gtest/gtest.h>

#include <array>
#include <thread>
#include <vector>

#include "c_calls.h"
#include "warpgather/dcn.h"
#include "warpgather/deformable_aggregation.h"
#include "warpgather/geometric_kernel_attn.h"
#include "warpgather/lsh_attention.h"
#include "warpgather/max_pool2d.h"
#include "warpgather/ms_deform_attn.h"

namespace warpgather::testing {
namespace {

// Built programs rely on these. A struct may grow only at its end, by whole multiples of 8 bytes
// without padding, and `Call::sized` must then still accept each size that it has had.
static_assert(sizeof(warpgather_tensor) == 96 && sizeof(warpgather_context) == 56);
static_assert(sizeof(warpgather_ms_deform_attn_args) == 736);
static_assert(sizeof(warpgather_geometric_kernel_attn_args) == 608);
static_assert(sizeof(warpgather_dcn_args) == 504);
static_assert(sizeof(warpgather_deformable_aggregation_args) == 624);
static_assert(sizeof(warpgather_lsh_attention_args) == 736);
static_assert(sizeof(warpgather_lsh_hash_args) == 520);
static_assert(sizeof(warpgather_lsh_cumulation_args) == 696);
static_assert(sizeof(warpgather_max_pool2d_args) == 320);

template <class Inputs, class Outputs, class Gradients>
void run_in_cpp(const Inputs& inputs, const Outputs& outputs, const DenseTensor& grad_output,
                const Gradients& gradients) {
  const CpuContext context;
  std::vector<std::byte> workspace(std::max(forward_workspace_bytes(inputs, context),
                                            backward_workspace_bytes(inputs, gradients, context)));
  forward(inputs, outputs, workspace, context);
  backward(inputs, grad_output.view(), gradients, workspace, context);
}

TEST(CApi, MsDeformAttn) {
  for (const int variant : {0, 1, 2, 3, 4}) {
    MsDeformAttnCall call;
    const std::array<int64_t, 2> points{3, 5};
    if (variant == 3) {
      call.locations = call.draw.tensor(DType::float32, {2, 90, 3, 8, 2});
      call.weights = call.draw.tensor(DType::float16, {2, 90, 3, 8});
    }
    const DenseTensor boxes = call.draw.tensor(DType::float32, {2, 90, 2, 4});
    Tensors want = call.results();
    want.push_back(boxes);
    Tensors got = want;
    auto args = call.args(got);
    ms_deform_attn::Inputs inputs{call.value.view(), call.shapes.view(), call.starts.view(),
                                  call.locations.view(), call.weights.view()};
    ms_deform_attn::Gradients gradients{want[1].data(), want[3].data(), want[2].data()};
    args.softmax = inputs.softmax = variant == 1;
    if (variant == 2) {
      args.mode = WARPGATHER_DISCRETE;
      inputs.mode = ms_deform_attn::Mode::discrete;
      args.grad_locations = gradients.locations = nullptr;
    }
    if (variant == 3) args.points_per_level = inputs.points_per_level.emplace(points).data();
    if (variant == 4) {
      args.reference_points = in_c(boxes);
      args.grad_reference_points = got[4].data();
      inputs.reference_points = boxes.view();
      gradients.reference_points = want[4].data();
    }
    run_in_cpp(inputs, want[0].data(), call.grad, gradients);
    for (const auto pass : MsDeformAttnCall::kPasses) run_on_threads(bound(pass, args));
    EXPECT_TRUE(got == want) << "variant " << variant;
  }
}

TEST(CApi, GeometricKernelAttn) {
  const GeometricKernelAttnCall call;
  const MsDeformAttnCall& in = call.in;
  Tensors want = call.results();
  run_in_cpp(geometric_kernel_attn::Inputs{in.value.view(), in.shapes.view(), in.starts.view(),
                                           in.locations.view(), in.weights.view()},
             want[0].data(), in.grad,
             geometric_kernel_attn::Gradients{want[1].data(), want[2].data()});
  EXPECT_TRUE(results_of(call) == want);
}

dcn::Inputs inputs_of(const DcnCall& call) {
  return {call.input.view(),
          call.offsets.view(),
          call.weights.view(),
          {{2, 3}, {2, 1}, {0, 1}, {1, 1}, DcnCall::kScale, true},
          true};
}

TEST(CApi, Dcn) {
  const DcnCall call;
  Tensors want = call.results();
  run_in_cpp(inputs_of(call), want[0].data(), call.grad,
             dcn::Gradients{want[1].data(), want[2].data(), want[3].data()});
  EXPECT_TRUE(results_of(call) == want);
}

TEST(CppApi, AnAllocatorIsAskedOnceAndOnlyForValidInputs) {
  const DcnCall call;
  DenseTensor output = call.grad;
  std::vector<std::byte> workspace;
  std::vector<int64_t> asked;
  const Allocator<void*> allocator{.results = [&](std::span<const int64_t> shape) -> void* {
                                     asked.insert(asked.end(), shape.begin(), shape.end());
                                     return output.data();
                                   },
                                   .workspace =
                                       [&](size_t bytes) {
                                         workspace.resize(workspace.size() + bytes);
                                         return Workspace(workspace);
                                       }};
  dcn::Inputs inputs = inputs_of(call);
  forward(inputs, allocator, CpuContext{});
  EXPECT_TRUE(output == results_of(call)[0]);
  const size_t bytes = forward_workspace_bytes(inputs, CpuContext{});
  inputs.window.remove_center = false;
  EXPECT_THROW(forward(inputs, allocator, CpuContext{}), std::invalid_argument);
  EXPECT_EQ(asked, (std::vector<int64_t>{2, 10, 17, 48}));
  EXPECT_EQ(workspace.size(), bytes);
}

TEST(CApi, DeformableAggregation) {
  const DeformableAggregationCall call;
  Tensors want = call.results();
  run_in_cpp(
      deformable_aggregation::Inputs{call.features.view(), call.shapes.view(), call.starts.view(),
                                     call.locations.view(), call.weights.view()},
      want[0].data(), call.grad,
      deformable_aggregation::Gradients{want[1].data(), want[2].data(), want[3].data()});
  EXPECT_TRUE(results_of(call) == want);
}

TEST(CApi, LshAttention) {
  for (const bool normalize : {false, true}) {
    const LshAttentionCall call{.normalize = normalize};
    Tensors want = call.results();
    run_in_cpp(lsh_attention::Inputs{call.query.view(),
                                     call.key.view(),
                                     call.value.view(),
                                     {call.query_mask.view(), call.key_mask.view()},
                                     {9, 4, call.signs.view()},
                                     normalize,
                                     want[1].view()},
               lsh_attention::Outputs{want[0].data(), want[1].data()}, call.grad,
               lsh_attention::Gradients{want[2].data(), want[3].data(), want[4].data()});
    EXPECT_TRUE(results_of(call) == want) << "normalize " << normalize;
  }
}

TEST(CApi, LshPrimitives) {
  Drawing draw{5};
  const DenseTensor query = draw.tensor(DType::float32, {2, 70, 32});
  const DenseTensor key = draw.tensor(DType::float16, {2, 90, 32});
  const DenseTensor value = draw.tensor(DType::bfloat16, {2, 90, 12});
  const DenseTensor key_mask = integers<int32_t>({2, 90}, {1, 0, 1, 1, 1});
  const DenseTensor signs = integers<int32_t>({2, 3, 2, 32}, {1, -1, -1, 1, 1, 1, -1});
  Tensors want{DenseTensor(DType::int32, {2, 70, 9}), DenseTensor(DType::int32, {2, 90, 9}),
               DenseTensor(DType::bfloat16, {2, 70, 12})};
  Tensors got = filled(want, std::byte{1});

  std::vector<std::byte> workspace(1 << 22);
  const lsh::Masks masks{std::nullopt, key_mask.view()};
  lsh::forward(lsh::HashInputs{query.view(), key.view(), masks, {9, 4, signs.view()}},
               {static_cast<int32_t*>(want[0].data()), static_cast<int32_t*>(want[1].data())},
               workspace, CpuContext{});
  lsh::forward(lsh::CumulationInputs{want[0].view(), want[1].view(), value.view(), query.view(),
                                     key.view(), masks, 12},
               want[2].data(), workspace, CpuContext{});

  auto hash = blank<warpgather_lsh_hash_args>();
  auto sum = blank<warpgather_lsh_cumulation_args>();
  hash.query = sum.query_weight = in_c(query);
  hash.key = sum.key_weight = in_c(key);
  hash.key_mask = sum.key_mask = in_c(key_mask);
  hash.signs = in_c(signs);
  hash.num_hashes = 9;
  hash.code_bits = 4;
  hash.query_codes = static_cast<int32_t*>(got[0].data());
  hash.key_codes = static_cast<int32_t*>(got[1].data());
  run_on_threads(bound(warpgather_lsh_hash, hash));
  sum.query_codes = in_c(got[0]);
  sum.key_codes = in_c(got[1]);
  sum.value = in_c(value);
  sum.capacity = 12;
  sum.output = got[2].data();
  run_on_threads(bound(warpgather_lsh_cumulation, sum));
  EXPECT_TRUE(got == want);
}

// The struct is on the heap, so that AddressSanitizer sees a read past its end.
template <class Call>
void expect_the_same_from_a_struct_of(size_t bytes) {
  const Call call;
  Tensors results = filled(call.results(), std::byte{1});
  auto args = call.args(results);
  args.struct_size = bytes;
  const auto* first = reinterpret_cast<const std::byte*>(&args);
  const std::vector<std::byte> older(first, first + bytes);
  for (const auto pass : Call::kPasses) {
    run_on_threads([&](const warpgather_context* context, size_t* needed_bytes) {
      return pass(reinterpret_cast<const decltype(args)*>(older.data()), context, needed_bytes);
    });
  }
  EXPECT_TRUE(results == results_of(call));
}

TEST(CApi, AProgramOfTheFirstReleaseStillRuns) {
  expect_the_same_from_a_struct_of<MsDeformAttnCall>(632);
  expect_the_same_from_a_struct_of<DeformableAggregationCall>(616);
  expect_the_same_from_a_struct_of<MaxPool2dCall>(304);
}

TEST(CApi, NamesTheInstructionSet) {
  const char* name = nullptr;
  ASSERT_EQ(warpgather_cpu_isa(&name), WARPGATHER_OK);
  EXPECT_STREQ(name, cpu_isa());
  EXPECT_EQ(warpgather_cpu_isa(nullptr), WARPGATHER_INVALID_ARGUMENT);
}

TEST(CApi, MaxPool2d) {
  const MaxPool2dCall call;
  Tensors want = call.results();
  const max_pool2d::Window window{{17, 10}, {2, 1}, {1, 0}, {1, 2}};
  std::vector<std::byte> workspace(1 << 20);
  max_pool2d::forward({call.input.view(), window},
                      {want[0].data(), want[2].data(), static_cast<int64_t*>(want[1].data())},
                      workspace, CpuContext{});
  max_pool2d::backward({call.grad.view(), want[2].data(), {40, 50}, window}, want[3].data(),
                       workspace, CpuContext{});
  EXPECT_TRUE(results_of(call) == want);
}

// Two channels of 2 x 3 pixels. The stride and the dilation are the defaults.
TEST(CApi, MaxPool2dWithTheChannelsLast) {
  const std::array<float, 12> pixels{1, 9, 5, 2, 3, 4, 7, 0, 2, 1, 0, 8};
  auto args = blank<warpgather_max_pool2d_args>();
  args.input = {nullptr, WARPGATHER_FLOAT32, 4, {1, 2, 2, 3}, nullptr, WARPGATHER_DEVICE_CPU};
  args.kernel_size[0] = args.kernel_size[1] = 2;
  args.ceil_mode = args.channels_last = 1;
  std::array<int64_t, 4> sizes{};
  size_t position_bytes = 0;
  ASSERT_EQ(warpgather_max_pool2d_output_sizes(&args, sizes.data(), &position_bytes),
            WARPGATHER_OK);
  ASSERT_TRUE(sizes == (std::array<int64_t, 4>{1, 2, 1, 2}) && position_bytes == 1);

  std::array<float, 4> output{};
  std::array<uint8_t, 4> positions{};
  std::array<int64_t, 4> indices{};
  args.input.data = pixels.data();
  args.output = output.data();
  args.positions = positions.data();
  args.indices = indices.data();
  run_on_threads(bound(warpgather_max_pool2d_forward, args));
  EXPECT_TRUE(output == (std::array<float, 4>{7, 9, 3, 8}));
  EXPECT_TRUE(indices == (std::array<int64_t, 4>{3, 0, 2, 5}));

  std::array<float, 12> gradient{};
  args.input.data = nullptr;
  args.grad_output = {output.data(), WARPGATHER_FLOAT32,   4, {1, 2, 1, 2},
                      nullptr,       WARPGATHER_DEVICE_CPU};
  args.grad_input = gradient.data();
  run_on_threads(bound(warpgather_max_pool2d_backward, args));
  EXPECT_TRUE(gradient == (std::array<float, 12>{0, 9, 0, 0, 3, 0, 7, 0, 0, 0, 0, 8}));
}

template <class Args>
struct Fault {
  void (*spoil)(Args&, warpgather_context&);
  const char* message;
};

template <class Call, class Args>
void expect_refusals(int pass, const std::vector<Fault<Args>>& faults) {
  const Call call;
  const Tensors untouched = call.results();
  std::vector<std::byte> workspace(1 << 20);
  for (const auto& [spoil, message] : faults) {
    Tensors results = untouched;
    Args args = call.args(results);
    auto context = blank<warpgather_context>();
    context.workspace = workspace.data();
    context.workspace_bytes = workspace.size();
    spoil(args, context);
    EXPECT_EQ(Call::kPasses.at(pass)(&args, &context, nullptr), WARPGATHER_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, warpgather_last_error());
    EXPECT_TRUE(results == untouched) << message;
  }
}

constexpr int kForward = 0;
constexpr int kBackward = 1;
constexpr int64_t k2To24 = int64_t{1} << 24;

template <class T>
void move_by_a_byte(T*& pointer) {
  pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + 1);
}

TEST(CApi, ARefusalNamesTheArgumentAndWritesNothing) {
  static constexpr std::array<int64_t, 4> kFarStrides{INT64_MIN, 72, 24, 1};
  expect_refusals<MsDeformAttnCall, warpgather_ms_deform_attn_args>(
      kForward,
      {{[](auto& args, auto&) { args.struct_size = 0; },
        "args.struct_size must be the struct's sizeof, 736, but got 0"},
       {[](auto& args, auto&) { args.struct_size = -1; }, "args.struct_size must be"},
       {[](auto&, auto& context) { context.struct_size = 8; }, "context.struct_size must be"},
       {[](auto& args, auto&) { args.weights = {}; }, "weights must have a dtype"},
       {[](auto& args, auto&) { args.level_start_index.dtype = 0; }, "has WARPGATHER_ABSENT"},
       {[](auto& args, auto&) { args.value.rank = 9; }, "value must have a rank from 0 to 8"},
       {[](auto& args, auto&) { args.value.device = 2; }, "value must be on WARPGATHER_DEVICE_CPU"},
       {[](auto& args, auto&) { args.weights.device = WARPGATHER_DEVICE_CUDA; },
        "weights must be on cpu"},
       {[](auto& args, auto&) { args.mode = 2; }, "mode must be WARPGATHER_BILINEAR or"},
       {[](auto& args, auto&) { args.value.data = nullptr; }, "value must have data"},
       {[](auto& args, auto&) { args.output = nullptr; }, "output must point to"},
       {[](auto& args, auto&) { move_by_a_byte(args.value.data); }, "value must be aligned to 2"},
       {[](auto& args, auto&) { move_by_a_byte(args.output); }, "output must be aligned to 2"},
       {[](auto& args, auto&) { std::fill_n(args.value.sizes, 4, INT32_MAX); },
        "value must have at most 2^48 elements"},
       {[](auto& args, auto&) { args.value.strides = kFarStrides.data(); },
        "value must span at most 2^48 elements"},
       {[](auto&, auto& context) { context.threads = -1; }, "threads must be at least 0"},
       {[](auto&, auto& context) { context.workspace_bytes = 8; }, "workspace must have"},
       {[](auto&, auto& context) { move_by_a_byte(context.workspace); },
        "workspace must be aligned"},
       {[](auto&, auto& context) { context.workspace = nullptr; }, "workspace must point to"}});
  expect_refusals<LshAttentionCall, warpgather_lsh_attention_args>(
      kBackward,
      {{[](auto& args, auto&) { args.sums = nullptr; }, "sums must have data"},
       {[](auto& args, auto&) { args.grad_output = {}; }, "grad_output must have a dtype"}});
  expect_refusals<MaxPool2dCall, warpgather_max_pool2d_args>(
      kBackward,
      {{[](auto& args, auto&) { args.input.sizes[0] = 1; }, "grad_output must have shape [batch=1"},
       {[](auto& args, auto&) { args.input.dtype = WARPGATHER_FLOAT16; },
        "must be float16 like input"},
       {[](auto& args, auto&) { args.positions = nullptr; }, "positions must point to"},
       {[](auto& args, auto&) { move_by_a_byte(args.positions); }, "positions must be aligned"}});
}

// Each input is within the limit, and far larger than its memory.
TEST(CApi, AResultOfMoreThan2To48ElementsIsRefused) {
  constexpr const char* kOutput = "the output must have at most 2^48 elements";
  expect_refusals<MsDeformAttnCall, warpgather_ms_deform_attn_args>(
      kForward, {{[](auto& args, auto&) {
                    args.value.sizes[3] = args.locations.sizes[1] = args.weights.sizes[1] = k2To24;
                  },
                  kOutput}});
  expect_refusals<DeformableAggregationCall, warpgather_deformable_aggregation_args>(
      kForward, {{[](auto& args, auto&) {
                    args.features.sizes[2] = args.locations.sizes[1] = args.weights.sizes[1] =
                        k2To24;
                  },
                  kOutput}});
  expect_refusals<LshAttentionCall, warpgather_lsh_attention_args>(
      kForward, {{[](auto& args, auto&) {
                    args.query_mask.sizes[1] = args.query.sizes[2] = args.value.sizes[3] = k2To24;
                  },
                  kOutput},
                 {[](auto& args, auto&) {
                    args.query_mask = args.key_mask = {};
                    args.query.sizes[0] = args.key.sizes[0] = args.value.sizes[0] = 1024;
                    args.key.sizes[2] = args.value.sizes[2] = k2To24;
                    args.num_hashes = 65536;
                  },
                  "the codes must have at most 2^48 elements"}});
  expect_refusals<MaxPool2dCall, warpgather_max_pool2d_args>(
      kForward, {{[](auto& args, auto&) {
                    std::ranges::copy(std::array<int64_t, 4>{k2To24, k2To24, 1, 1},
                                      args.input.sizes);
                    args.kernel_size[0] = args.kernel_size[1] = 2;
                    args.stride[0] = args.padding[1] = args.dilation[1] = 1;
                  },
                  kOutput}});
}

TEST(CApi, AStructOfALaterVersionWorksUnlessItSetsAnUnknownField) {
  const MsDeformAttnCall call;
  Tensors results = call.results();
  struct {
    warpgather_ms_deform_attn_args known;
    int64_t unknown;
  } later{call.args(results), 0};
  later.known.struct_size = sizeof(later);
  for (const auto pass : MsDeformAttnCall::kPasses) run_on_threads(bound(pass, later.known));
  EXPECT_TRUE(results == results_of(call));

  later.unknown = 1;
  const auto context = blank<warpgather_context>();
  size_t bytes = 0;
  EXPECT_EQ(warpgather_ms_deform_attn_forward(&later.known, &context, &bytes),
            WARPGATHER_INVALID_ARGUMENT);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "byte 736 is set", warpgather_last_error());
}

TEST(CApi, EachThreadHasItsOwnLastError) {
  warpgather_ms_deform_attn_forward(nullptr, nullptr, nullptr);
  std::jthread([] {
    EXPECT_STREQ(warpgather_last_error(), "");
    const MaxPool2dCall call;
    Tensors results = call.results();
    const auto args = call.args(results);
    warpgather_max_pool2d_forward(&args, nullptr, nullptr);
    EXPECT_STREQ(warpgather_last_error(), "max_pool2d: context must be given, but is null");
  }).join();
  EXPECT_STREQ(warpgather_last_error(), "ms_deform_attn: args must be given, but is null");
}

TEST(CApi, CudaThatIsNotBuiltIsAnError) {
  if (warpgather_cuda_build() != nullptr) GTEST_SKIP() << "this build has CUDA";
  const MaxPool2dCall call;
  Tensors results = call.results();
  auto args = call.args(results);
  args.input.device = WARPGATHER_DEVICE_CUDA;
  const auto context = blank<warpgather_context>();
  EXPECT_EQ(warpgather_max_pool2d_forward(&args, &context, nullptr), WARPGATHER_CUDA_ERROR);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "for the CPU only", warpgather_last_error());
}

}  // namespace
}  // namespace warpgather::testing
