// The C interface to all operators. docs/guide/native.md explains it, and each operator's page has
// its formula and limits.
//
// - Start from a struct of zeros, which is each optional field's default, and set `struct_size` to
//   its `sizeof`. Such a struct may gain fields at its end; nothing else here ever changes.
// - One struct serves both passes. Each ignores the fields that are the other's.
// - A pass runs where its first tensor is. With an invalid argument it writes nothing.
// - Results are dense, row-major, written in full, and must not overlap an input. A gradient has
//   the dtype and shape of its input, and is not computed if its pointer is null.
// - If `needed_bytes` is not null, a pass does not run. It checks its inputs, and stores the size
//   of the workspace that it needs. It reads no data but shapes and starts that are on the host.
// - No function keeps a pointer, and any may be called from several threads at once.
#ifndef WARPGATHER_C_API_H
#define WARPGATHER_C_API_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// NOLINTBEGIN(modernize-use-using, performance-enum-size): this is C.

/// Later versions may add failures.
typedef enum warpgather_status {
  WARPGATHER_OK = 0,
  WARPGATHER_INVALID_ARGUMENT = 1,
  /// CUDA reported an error, or the library was built without it.
  WARPGATHER_CUDA_ERROR = 2,
  /// The host could not give the few bytes of bookkeeping that are not in the workspace.
  WARPGATHER_OUT_OF_MEMORY = 3,
  /// A fault of the library.
  WARPGATHER_INTERNAL_ERROR = 4,
} warpgather_status;

/// Why this thread's last failed call failed, or "". Valid until another of its calls fails.
const char* warpgather_last_error(void);

/// As in "0.1.0".
const char* warpgather_version(void);

/// As in "CUDA 12.9, architectures 8.0 9.0+PTX". Null if the library was built without CUDA.
const char* warpgather_cuda_build(void);

/// Fails, with the remedy as its message, if the CUDA kernels cannot run on the current device.
warpgather_status warpgather_check_cuda_build(void);

/// Gives the instruction set that the CPU kernels use: "baseline", "avx2" or "avx512".
warpgather_status warpgather_cpu_isa(const char** name);

enum warpgather_dtype {
  WARPGATHER_ABSENT = 0,  ///< An optional tensor that is not given.
  WARPGATHER_FLOAT16 = 1,
  WARPGATHER_BFLOAT16 = 2,
  WARPGATHER_FLOAT32 = 3,
  WARPGATHER_FLOAT64 = 4,
  WARPGATHER_INT32 = 5,
  WARPGATHER_INT64 = 6,
};

enum warpgather_device {
  WARPGATHER_DEVICE_CPU = 0,
  WARPGATHER_DEVICE_CUDA = 1,  ///< The calling thread's current device.
};

enum { WARPGATHER_MAX_RANK = 8 };

typedef struct warpgather_tensor {
  const void* data;  ///< Aligned to one element, as results are too.
  int32_t dtype;     ///< A `warpgather_dtype`.
  int32_t rank;
  int64_t sizes[WARPGATHER_MAX_RANK];
  const int64_t* strides;  ///< In elements, one for each size. Null means dense and row-major.
  int32_t device;          ///< A `warpgather_device`.
} warpgather_tensor;

typedef void (*warpgather_task)(void* closure, int32_t index);

typedef struct warpgather_context {
  size_t struct_size;

  /// Scratch memory where the pass runs, aligned to 16 bytes. Its contents do not matter.
  void* workspace;
  size_t workspace_bytes;

  /// Calls `task(closure, 0)` to `task(closure, count - 1)`, in any order or together, and returns
  /// when all are done. If it is null, they run on the calling thread.
  void (*parallel_for)(void* pool, int32_t count, warpgather_task task, void* closure);
  void* pool;
  /// The most tasks that a pass on the CPU asks to run at once; 0 means 1. It changes the size of
  /// the workspace, but never a result.
  int32_t threads;

  /// Unless 0, asks CUDA for the same bits on every run, also where atomics would be faster.
  int32_t repeatable;
  /// A `cudaStream_t`. Work is queued there and never waited for.
  void* stream;
} warpgather_context;

// Multi-scale deformable attention.

enum warpgather_mode {
  WARPGATHER_BILINEAR = 0,
  WARPGATHER_DISCRETE = 1,  ///< One pixel for each sample. The locations then have no gradient.
};

typedef struct warpgather_ms_deform_attn_args {
  size_t struct_size;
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
  /// A `warpgather_mode`.
  int32_t mode;
  /// Unless 0, the weights are logits, normalised over the samples of a head.
  int32_t softmax;

  /// Forward: [batch, queries, heads * channels], in the value's dtype.
  void* output;

  /// Backward: dense, and like the output.
  warpgather_tensor grad_output;
  void* grad_value;
  void* grad_locations;
  void* grad_weights;

  /// Optional [batch, queries, levels or 1, 2 or 4]; dense; float32, or float64 beside a float64
  /// value. The locations are then offsets from these points (x, y) or boxes (x, y, width, height),
  /// as in Deformable DETR. Only for bilinear samples, as many on each level. Offsets and weights
  /// may then also be packed: views of one dense tensor, in which each query's weights follow its
  /// offsets. Their gradients are packed likewise, and are computed together or not at all.
  warpgather_tensor reference_points;
  void* grad_reference_points;
} warpgather_ms_deform_attn_args;

warpgather_status warpgather_ms_deform_attn_forward(const warpgather_ms_deform_attn_args* args,
                                                    const warpgather_context* context,
                                                    size_t* needed_bytes);
warpgather_status warpgather_ms_deform_attn_backward(const warpgather_ms_deform_attn_args* args,
                                                     const warpgather_context* context,
                                                     size_t* needed_bytes);

// Geometric kernel attention. The fields are those of deformable attention, but the locations are
// in pixels, and may be integers.

typedef struct warpgather_geometric_kernel_attn_args {
  size_t struct_size;
  warpgather_tensor value;
  warpgather_tensor spatial_shapes;
  warpgather_tensor level_start_index;
  warpgather_tensor locations;
  warpgather_tensor weights;

  void* output;

  warpgather_tensor grad_output;
  void* grad_value;
  void* grad_weights;
} warpgather_geometric_kernel_attn_args;

warpgather_status warpgather_geometric_kernel_attn_forward(
    const warpgather_geometric_kernel_attn_args* args, const warpgather_context* context,
    size_t* needed_bytes);
warpgather_status warpgather_geometric_kernel_attn_backward(
    const warpgather_geometric_kernel_attn_args* args, const warpgather_context* context,
    size_t* needed_bytes);

// The sampling of DCNv3 and DCNv4. Each pair is (height, width).

typedef struct warpgather_dcn_args {
  size_t struct_size;
  /// [batch, height, width, groups * channels]. The pixels of an image must be one stride apart.
  warpgather_tensor input;
  /// [batch, output height, output width, groups, points, 2] as (x, y), or with the last three
  /// axes as one. The points go column by column. All pixels of the batch must be one stride apart,
  /// and a group's numbers adjacent, as they are in slices of DCNv4's packed tensor.
  warpgather_tensor offsets;
  /// [batch, output height, output width, groups, points], or with the last two as one; likewise.
  warpgather_tensor weights;
  int64_t kernel_size[2];
  int64_t stride[2];  ///< Two zeros mean 1.
  int64_t padding[2];
  int64_t dilation[2];  ///< Two zeros mean 1.
  /// Null means 1. It is a pointer because 0 is a valid scale.
  const double* offset_scale;
  /// Unless 0, the weights are logits, normalised over the points of a group.
  int32_t softmax;
  /// Unless 0, the kernel's center is no sample.
  int32_t remove_center;

  /// Forward: [batch, output height, output width, groups * channels], in the input's dtype.
  void* output;

  /// Backward: dense, and like the output.
  warpgather_tensor grad_output;
  void* grad_input;
  void* grad_offsets;
  void* grad_weights;
} warpgather_dcn_args;

warpgather_status warpgather_dcn_forward(const warpgather_dcn_args* args,
                                         const warpgather_context* context, size_t* needed_bytes);
warpgather_status warpgather_dcn_backward(const warpgather_dcn_args* args,
                                          const warpgather_context* context, size_t* needed_bytes);

// Deformable aggregation. All tensors are dense, and all but the weights are row-major.

typedef struct warpgather_deformable_aggregation_args {
  size_t struct_size;
  /// [batch, pixels, channels].
  warpgather_tensor features;
  /// [cameras, scales, 2] as (height, width); on the host or with the features.
  warpgather_tensor spatial_shapes;
  /// [cameras, scales], likewise; absent if the maps are packed.
  warpgather_tensor start_index;
  /// [batch, anchors, points, cameras, 2] as (x, y).
  warpgather_tensor locations;
  /// [batch, anchors, points, cameras, scales, groups]. Their order in memory may also be
  /// Sparse4D's, [batch, anchors, cameras, scales, points, groups].
  warpgather_tensor weights;

  /// Forward: [batch, anchors, channels], in the features' dtype.
  void* output;

  /// Backward: like the output.
  warpgather_tensor grad_output;
  void* grad_features;
  void* grad_locations;
  void* grad_weights;

  /// Unless 0, the features' gradient is added to what `grad_features` holds.
  int64_t adds_to_grad_features;
} warpgather_deformable_aggregation_args;

warpgather_status warpgather_deformable_aggregation_forward(
    const warpgather_deformable_aggregation_args* args, const warpgather_context* context,
    size_t* needed_bytes);
warpgather_status warpgather_deformable_aggregation_backward(
    const warpgather_deformable_aggregation_args* args, const warpgather_context* context,
    size_t* needed_bytes);

// LSH attention. An axis of heads may follow the batch's: in all of query, key and value, and then
// in any mask. All tensors but the signs may have any strides.

typedef struct warpgather_lsh_attention_args {
  size_t struct_size;
  /// [batch, queries, channels] and [batch, keys, channels].
  warpgather_tensor query;
  warpgather_tensor key;
  /// [batch, keys, value channels].
  warpgather_tensor value;
  /// Optional int32 [batch, queries] and [batch, keys], in which 0 marks a token as absent.
  warpgather_tensor query_mask;
  warpgather_tensor key_mask;
  /// int32 [batch * heads, 3, parts, width], drawn at random: positive counts as +1, and the rest
  /// as -1. The width is the channels' next power of two, at least 32. A part gives
  /// `width / code_bits` hashes, and there are just enough parts.
  warpgather_tensor signs;
  int64_t num_hashes;
  int32_t code_bits;
  /// Unless 0, gives the queries, the keys and the output a length of 1, as Python does by default.
  int32_t normalize;

  /// Forward: the query's shape, but the value's channels and dtype.
  void* output;
  /// The output before it is normalised and rounded: float64 if the value is, or else float32.
  /// Forward writes it unless it is null, and backward reads it if `normalize` is set.
  void* sums;

  /// Backward: like the output.
  warpgather_tensor grad_output;
  void* grad_query;
  void* grad_key;
  void* grad_value;
} warpgather_lsh_attention_args;

warpgather_status warpgather_lsh_attention_forward(const warpgather_lsh_attention_args* args,
                                                   const warpgather_context* context,
                                                   size_t* needed_bytes);
warpgather_status warpgather_lsh_attention_backward(const warpgather_lsh_attention_args* args,
                                                    const warpgather_context* context,
                                                    size_t* needed_bytes);

// The primitives of LSH attention, which have one pass each, and no axis of heads.

typedef struct warpgather_lsh_hash_args {
  size_t struct_size;
  /// [batch, queries, width] and [batch, keys, width]. The width is a power of two.
  warpgather_tensor query;
  warpgather_tensor key;
  /// These five are as for the attention, with that width.
  warpgather_tensor query_mask;
  warpgather_tensor key_mask;
  warpgather_tensor signs;
  int64_t num_hashes;
  int64_t code_bits;

  /// [batch, queries, num_hashes] and [batch, keys, num_hashes].
  int32_t* query_codes;
  int32_t* key_codes;
} warpgather_lsh_hash_args;

warpgather_status warpgather_lsh_hash(const warpgather_lsh_hash_args* args,
                                      const warpgather_context* context, size_t* needed_bytes);

typedef struct warpgather_lsh_cumulation_args {
  size_t struct_size;
  /// int32 [batch, queries, hashes] and [batch, keys, hashes].
  warpgather_tensor query_codes;
  warpgather_tensor key_codes;
  /// [batch, keys, channels].
  warpgather_tensor value;
  /// [batch, queries, weights] and [batch, keys, weights]; both absent for the plain sum.
  warpgather_tensor query_weight;
  warpgather_tensor key_weight;
  warpgather_tensor query_mask;
  warpgather_tensor key_mask;
  /// Must be given. A code that is negative, or not below this, collides with nothing.
  int64_t capacity;

  /// [batch, queries, channels], in the value's dtype.
  void* output;
} warpgather_lsh_cumulation_args;

warpgather_status warpgather_lsh_cumulation(const warpgather_lsh_cumulation_args* args,
                                            const warpgather_context* context,
                                            size_t* needed_bytes);

// Max pooling. All tensors are dense, and each pair is (height, width).

typedef struct warpgather_max_pool2d_args {
  size_t struct_size;
  /// [batch, channels, height, width], whatever the order in memory. Only forward needs its data.
  warpgather_tensor input;
  int64_t kernel_size[2];
  int64_t stride[2];  ///< Two zeros mean the kernel's size.
  int64_t padding[2];
  int64_t dilation[2];  ///< Two zeros mean 1.
  int32_t ceil_mode;
  /// Unless 0, inputs and results have the channels innermost. Null strides then mean that too.
  int32_t channels_last;

  /// Forward: in the input's dtype.
  void* output;
  /// Unless it is null, gets each maximum's `y * width + x`. It needs `positions` too.
  int64_t* indices;
  /// Each maximum's place in its window, in a private encoding. Forward writes it unless it is
  /// null. Backward reads it, and trusts that it comes from a forward pass with the same fields.
  void* positions;

  /// Backward: like the output.
  warpgather_tensor grad_output;
  void* grad_input;  ///< Must be given.

  /// These affect only the speed of the forward pass on CUDA; 0 leaves the choice to the library.
  /// The threads of a block: a multiple of 32, up to 512.
  int64_t block_threads;
  /// The shared memory that a block aims to fill, if the channels are not last. Up to 65536.
  int64_t tile_bytes;
} warpgather_max_pool2d_args;

/// Gives the sizes of each result of the forward pass and, if asked, the bytes of one position.
warpgather_status warpgather_max_pool2d_output_sizes(const warpgather_max_pool2d_args* args,
                                                     int64_t sizes[4], size_t* position_bytes);

warpgather_status warpgather_max_pool2d_forward(const warpgather_max_pool2d_args* args,
                                                const warpgather_context* context,
                                                size_t* needed_bytes);
warpgather_status warpgather_max_pool2d_backward(const warpgather_max_pool2d_args* args,
                                                 const warpgather_context* context,
                                                 size_t* needed_bytes);

// NOLINTEND(modernize-use-using, performance-enum-size)

#ifdef __cplusplus
}
#endif

#endif
