// Both passes of all five operators through the C interface: on the CPU, and on a GPU if there is
// one. It exits with 1 if a result is wrong.
#include <warpgather/c_api.h>

#include "device.h"
#include "scene.h"

static void check(warpgather_status status) {
  require(status == WARPGATHER_OK, warpgather_last_error());
}

// Asks for the workspace's size, and then runs. A real program would keep the workspace.
#define RUN(pass, args, where)                                                              \
  do {                                                                                      \
    warpgather_context context = {.struct_size = sizeof context, .stream = (where).stream}; \
    check(pass(args, &context, &context.workspace_bytes));                                  \
    context.workspace = allocate(where, context.workspace_bytes);                           \
    check(pass(args, &context, NULL));                                                      \
    release(where, context.workspace);                                                      \
  } while (0)

// The sizes end at the first 0.
static warpgather_tensor dense(device where, int32_t dtype, const void* data,
                               const int64_t* sizes) {
  warpgather_tensor tensor = {.data = data, .dtype = dtype};
  tensor.device = where.is_gpu ? WARPGATHER_DEVICE_CUDA : WARPGATHER_DEVICE_CPU;
  for (; *sizes != 0; ++sizes) tensor.sizes[tensor.rank++] = *sizes;
  return tensor;
}

#define FLOATS(where, data, ...) dense(where, WARPGATHER_FLOAT32, data, (int64_t[]){__VA_ARGS__, 0})
#define INTEGERS(where, data, ...) dense(where, WARPGATHER_INT32, data, (int64_t[]){__VA_ARGS__, 0})

static const device cpu = {.is_gpu = false};
static const int32_t map_shape[2] = {HEIGHT, WIDTH};  // It may stay on the host.

static void ms_deform_attn(device where, const inputs* in, results* out) {
  const warpgather_ms_deform_attn_args args = {
      .struct_size = sizeof args,
      .value = FLOATS(where, in->map, 1, PIXELS, 1, CHANNELS),
      .spatial_shapes = INTEGERS(cpu, map_shape, 1, 2),
      .locations = FLOATS(where, in->locations, 1, QUERIES, 1, 1, POINTS, 2),
      .weights = FLOATS(where, in->weights, 1, QUERIES, 1, 1, POINTS),
      .output = out->output,
      .grad_output = FLOATS(where, in->grad_output, 1, QUERIES, CHANNELS),
      .grad_value = out->grad_map,
      .grad_locations = out->grad_locations,
      .grad_weights = out->grad_weights};
  RUN(warpgather_ms_deform_attn_forward, &args, where);
  RUN(warpgather_ms_deform_attn_backward, &args, where);
}

static void geometric_kernel_attn(device where, const inputs* in, results* out) {
  const warpgather_geometric_kernel_attn_args args = {
      .struct_size = sizeof args,
      .value = FLOATS(where, in->map, 1, PIXELS, 1, CHANNELS),
      .spatial_shapes = INTEGERS(cpu, map_shape, 1, 2),
      .locations = INTEGERS(where, in->pixels, 1, QUERIES, 1, 1, POINTS, 2),
      .weights = FLOATS(where, in->weights, 1, QUERIES, 1, 1, POINTS),
      .output = out->output,
      .grad_output = FLOATS(where, in->grad_output, 1, QUERIES, CHANNELS),
      .grad_value = out->grad_map,
      .grad_weights = out->grad_weights};
  RUN(warpgather_geometric_kernel_attn_forward, &args, where);
  RUN(warpgather_geometric_kernel_attn_backward, &args, where);
}

static void deformable_aggregation(device where, const inputs* in, results* out) {
  const warpgather_deformable_aggregation_args args = {
      .struct_size = sizeof args,
      .features = FLOATS(where, in->map, 1, PIXELS, CHANNELS),
      .spatial_shapes = INTEGERS(cpu, map_shape, 1, 1, 2),
      .locations = FLOATS(where, in->locations, 1, QUERIES, POINTS, 1, 2),
      .weights = FLOATS(where, in->weights, 1, QUERIES, POINTS, 1, 1, 1),
      .output = out->output,
      .grad_output = FLOATS(where, in->grad_output, 1, QUERIES, CHANNELS),
      .grad_features = out->grad_map,
      .grad_locations = out->grad_locations,
      .grad_weights = out->grad_weights};
  RUN(warpgather_deformable_aggregation_forward, &args, where);
  RUN(warpgather_deformable_aggregation_backward, &args, where);
}

static void lsh_attention(device where, const inputs* in, results* out) {
  const warpgather_lsh_attention_args args = {
      .struct_size = sizeof args,
      .query = FLOATS(where, in->queries, 1, QUERIES, CHANNELS),
      .key = FLOATS(where, in->keys, 1, PIXELS, CHANNELS),
      .value = FLOATS(where, in->map, 1, PIXELS, CHANNELS),
      .signs = INTEGERS(where, in->signs, 1, 3, 1, CHANNELS),
      .num_hashes = 8,
      .code_bits = 4,
      .output = out->output,
      .grad_output = FLOATS(where, in->grad_output, 1, QUERIES, CHANNELS),
      .grad_query = out->grad_queries,
      .grad_key = out->grad_keys,
      .grad_value = out->grad_map};
  RUN(warpgather_lsh_attention_forward, &args, where);
  RUN(warpgather_lsh_attention_backward, &args, where);
}

static void max_pool2d(device where, const inputs* in, results* out) {
  const warpgather_max_pool2d_args args = {
      .struct_size = sizeof args,
      .input = FLOATS(where, in->map, 1, CHANNELS, HEIGHT, WIDTH),
      .kernel_size = {2, 2},
      .channels_last = 1,
      .output = out->output,
      .positions = out->positions,
      .grad_output = FLOATS(where, in->grad_output, 1, CHANNELS, HEIGHT / 2, WIDTH / 2),
      .grad_input = out->grad_map};
  RUN(warpgather_max_pool2d_forward, &args, where);
  RUN(warpgather_max_pool2d_backward, &args, where);
}

typedef struct example {
  const char* name;
  void (*run)(device, const inputs*, results*);
  formula* output;
} example;

static void try_on(device where, const example* op, const inputs* given, results* found) {
  inputs* in = allocate(where, sizeof *in);
  results* out = allocate(where, sizeof *out);
  *found = (results){0};
  transfer(where, in, given, sizeof *in);
  transfer(where, out, found, sizeof *out);
  op->run(where, in, out);
  transfer(where, found, out, sizeof *out);
  release(where, in);
  release(where, out);
  check_results(given, found, op->output);
}

int main(int argc, char** argv) {
  const example examples[] = {{"ms_deform_attn", ms_deform_attn, sum_of_samples},
                              {"geometric_kernel_attn", geometric_kernel_attn, sum_of_pixels},
                              {"deformable_aggregation", deformable_aggregation, sum_of_samples},
                              {"lsh_attention", lsh_attention, sum_of_own_kind},
                              {"max_pool2d", max_pool2d, last_of_window}};
  const char* cuda = warpgather_cuda_build();
  printf("warpgather %s, %s\n", warpgather_version(), cuda != NULL ? cuda : "without CUDA");
  device gpu = cpu;
  const bool has_gpu = open_gpu(&gpu, argc, argv);

  static inputs given;
  static results on_cpu;
  static results on_gpu;
  draw_inputs(&given);
  for (size_t i = 0; i < sizeof examples / sizeof *examples; ++i) {
    try_on(cpu, &examples[i], &given, &on_cpu);
    printf("cpu: %s is right\n", examples[i].name);
    if (!has_gpu) continue;
    try_on(gpu, &examples[i], &given, &on_gpu);
    check_alike(&on_gpu, &on_cpu);
    printf("cuda: %s is right, and agrees with the CPU\n", examples[i].name);
  }
  return 0;
}
