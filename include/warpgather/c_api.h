// The C interface to all operators. docs/native.md explains it, and each operator's page has its
// formula and limits.
//
// - Start from a struct of zeros: that is each optional field's default. The structs never change.
// - No function keeps a pointer, and any may be called from several threads at once.
// - A pass runs where its first tensor is. With an invalid argument it writes nothing.
// - Results are dense, row-major, written in full, and must not overlap an input. A gradient has
//   the dtype and shape of its input, and is not computed if its pointer is null.
// - If `needed_bytes` is not null, a pass only checks its inputs, and stores the size of the
//   workspace that it needs. It then reads no data but shapes and starts that are on the host.
#ifndef WARPGATHER_C_API_H
#define WARPGATHER_C_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C.

typedef enum warpgather_status {
  WARPGATHER_OK = 0,
  WARPGATHER_INVALID_ARGUMENT = 1,
  /// CUDA reported an error, or the library was built without it.
  WARPGATHER_CUDA_ERROR = 2,
  /// The host could not give the few bytes of bookkeeping that are not in the workspace.
  WARPGATHER_OUT_OF_MEMORY = 3,
} warpgather_status;

/// Why this thread's last failed call failed, or "". Valid until another of its calls fails.
const char* warpgather_last_error(void);

/// As in "0.1.0".
const char* warpgather_version(void);

/// As in "CUDA 12.9, architectures 8.0 9.0+PTX". Null if the library was built without CUDA.
const char* warpgather_cuda_build(void);

enum warpgather_dtype {
  WARPGATHER_ABSENT = 0,  ///< An optional tensor that is not given.
  WARPGATHER_FLOAT16 = 1,
  WARPGATHER_BFLOAT16 = 2,
  WARPGATHER_FLOAT32 = 3,
  WARPGATHER_FLOAT64 = 4,
  WARPGATHER_INT32 = 5,
  WARPGATHER_INT64 = 6,
};

enum { WARPGATHER_MAX_RANK = 6 };

typedef struct warpgather_tensor {
  const void* data;  ///< Aligned to one element, as results are too.
  int32_t dtype;     ///< A `warpgather_dtype`.
  int32_t rank;
  int64_t sizes[WARPGATHER_MAX_RANK];
  const int64_t* strides;  ///< In elements, one for each size. Null means dense and row-major.
  bool on_cuda;            ///< On the context's device, and not on the host.
} warpgather_tensor;

typedef void (*warpgather_task)(void* closure, int32_t index);

typedef struct warpgather_context {
  /// Scratch memory where the pass runs, aligned to 16 bytes. Its contents do not matter.
  void* workspace;
  size_t workspace_bytes;

  /// The most tasks that a pass on the CPU asks to run at once; 0 means 1. It changes the size of
  /// the workspace, but never a result.
  int32_t threads;
  /// Calls `task(closure, 0)` to `task(closure, count - 1)`, in any order or together, and returns
  /// when all are done. If it is null, they run on the calling thread.
  void (*parallel_for)(void* pool, int32_t count, warpgather_task task, void* closure);
  void* pool;

  /// The ordinal of the current CUDA device.
  int32_t cuda_device;
  /// A `cudaStream_t`. Work is queued there and never waited for.
  void* stream;
  /// Asks CUDA for the same bits on every run, also where atomics would be faster.
  bool repeatable;
} warpgather_context;

// Multi-scale deformable attention. The output is [batch, queries, heads * channels], in the
// value's dtype.

typedef struct warpgather_ms_deform_attn_inputs {
  /// [batch, pixels, heads, channels], with any strides.
  warpgather_tensor value;
  /// [levels, 2] as (height, width); on the host or with the value.
  warpgather_tensor spatial_shapes;
  /// [levels], likewise; absent if the levels are packed.
  warpgather_tensor level_start_index;
  /// [batch, queries, heads, levels, points, 2] as (x, y); dense.
  warpgather_tensor locations;
  /// [batch, queries, heads, levels, points]; dense.
  warpgather_tensor weights;
  /// Null, or a count for each level, on the host. The samples then have one axis, of the counts'
  /// sum, in place of [levels, points].
  const int64_t* points_per_level;
  /// One pixel for each sample. The locations then have no gradient.
  bool discrete;
  /// The weights are logits, normalised over the samples of a head.
  bool softmax;
} warpgather_ms_deform_attn_inputs;

warpgather_status warpgather_ms_deform_attn_forward(const warpgather_ms_deform_attn_inputs* inputs,
                                                    void* output, const warpgather_context* context,
                                                    size_t* needed_bytes);

/// `grad_output` is dense.
warpgather_status warpgather_ms_deform_attn_backward(
    const warpgather_ms_deform_attn_inputs* inputs, const warpgather_tensor* grad_output,
    void* grad_value, void* grad_locations, void* grad_weights, const warpgather_context* context,
    size_t* needed_bytes);

// Geometric kernel attention. The shapes are those of deformable attention, but the locations are
// in pixels, and may be integers.

typedef struct warpgather_geometric_kernel_attn_inputs {
  warpgather_tensor value;
  warpgather_tensor spatial_shapes;
  warpgather_tensor level_start_index;
  warpgather_tensor locations;
  warpgather_tensor weights;
} warpgather_geometric_kernel_attn_inputs;

warpgather_status warpgather_geometric_kernel_attn_forward(
    const warpgather_geometric_kernel_attn_inputs* inputs, void* output,
    const warpgather_context* context, size_t* needed_bytes);

warpgather_status warpgather_geometric_kernel_attn_backward(
    const warpgather_geometric_kernel_attn_inputs* inputs, const warpgather_tensor* grad_output,
    void* grad_value, void* grad_weights, const warpgather_context* context, size_t* needed_bytes);

// Deformable aggregation. All tensors are dense. The output is [batch, anchors, channels], in the
// features' dtype.

typedef struct warpgather_deformable_aggregation_inputs {
  /// [batch, pixels, channels].
  warpgather_tensor features;
  /// [cameras, scales, 2] as (height, width); on the host or with the features.
  warpgather_tensor spatial_shapes;
  /// [cameras, scales], likewise; absent if the maps are packed.
  warpgather_tensor start_index;
  /// [batch, anchors, points, cameras, 2] as (x, y).
  warpgather_tensor locations;
  /// [batch, anchors, points, cameras, scales, groups].
  warpgather_tensor weights;
} warpgather_deformable_aggregation_inputs;

warpgather_status warpgather_deformable_aggregation_forward(
    const warpgather_deformable_aggregation_inputs* inputs, void* output,
    const warpgather_context* context, size_t* needed_bytes);

warpgather_status warpgather_deformable_aggregation_backward(
    const warpgather_deformable_aggregation_inputs* inputs, const warpgather_tensor* grad_output,
    void* grad_features, void* grad_locations, void* grad_weights,
    const warpgather_context* context, size_t* needed_bytes);

// LSH attention. The output has the query's shape, but the value's channels and dtype. An axis of
// heads may follow the batch's: in all of query, key and value, and then in any mask.

typedef struct warpgather_lsh_attention_inputs {
  /// [batch, queries, channels] and [batch, keys, channels], with any strides.
  warpgather_tensor query;
  warpgather_tensor key;
  /// [batch, keys, value channels], with any strides.
  warpgather_tensor value;
  /// Optional int32 [batch, queries] and [batch, keys], in which 0 marks a token as absent.
  warpgather_tensor query_mask;
  warpgather_tensor key_mask;
  /// Dense int32 [batch * heads, 3, parts, width], drawn at random: positive counts as +1, and the
  /// rest as -1. The width is the channels' next power of two, at least 32. A part gives
  /// `width / code_bits` hashes, and there are just enough parts.
  warpgather_tensor signs;
  int64_t num_hashes;
  int64_t code_bits;
  /// Gives the queries, the keys and the output a length of 1, as Python does by default.
  bool normalize;
} warpgather_lsh_attention_inputs;

/// `sums`, unless it is null, gets the output before it is normalised and rounded: float64 if the
/// value is, or else float32.
warpgather_status warpgather_lsh_attention_forward(const warpgather_lsh_attention_inputs* inputs,
                                                   void* output, void* sums,
                                                   const warpgather_context* context,
                                                   size_t* needed_bytes);

/// `sums` may be null unless `normalize` is set.
warpgather_status warpgather_lsh_attention_backward(
    const warpgather_lsh_attention_inputs* inputs, const warpgather_tensor* sums,
    const warpgather_tensor* grad_output, void* grad_query, void* grad_key, void* grad_value,
    const warpgather_context* context, size_t* needed_bytes);

// Max pooling. Sizes are [batch, channels, height, width], whatever the order in memory.

/// Each pair is (height, width).
typedef struct warpgather_max_pool2d_options {
  int64_t kernel_size[2];
  int64_t stride[2];  ///< Two zeros mean the kernel's size.
  int64_t padding[2];
  int64_t dilation[2];  ///< Two zeros mean 1.
  bool ceil_mode;
  /// Inputs and results are dense with the channels innermost. Null strides then mean that too.
  bool channels_last;
} warpgather_max_pool2d_options;

/// Gives the sizes of each result of the forward pass and, if asked, the bytes of one position.
warpgather_status warpgather_max_pool2d_output_sizes(const warpgather_tensor* input,
                                                     const warpgather_max_pool2d_options* options,
                                                     int64_t sizes[4], int64_t* position_bytes);

/// `positions`, unless it is null, gets what the backward pass needs, in a private encoding.
/// `indices`, unless it is null, gets each winner's `y * width + x`; it needs `positions` too.
warpgather_status warpgather_max_pool2d_forward(const warpgather_tensor* input,
                                                const warpgather_max_pool2d_options* options,
                                                void* output, void* positions, int64_t* indices,
                                                const warpgather_context* context,
                                                size_t* needed_bytes);

/// `positions` must be those of a forward pass with these options, on an input of this size.
warpgather_status warpgather_max_pool2d_backward(const warpgather_tensor* grad_output,
                                                 const void* positions, int64_t input_height,
                                                 int64_t input_width,
                                                 const warpgather_max_pool2d_options* options,
                                                 void* grad_input,
                                                 const warpgather_context* context,
                                                 size_t* needed_bytes);

// NOLINTEND(modernize-use-using, performance-enum-size)

#ifdef __cplusplus
}
#endif

#endif
