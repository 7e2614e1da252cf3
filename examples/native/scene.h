// Inputs whose results are known in closed form, and the checks of those results.
#ifndef EXAMPLE_SCENE_H
#define EXAMPLE_SCENE_H

#include <math.h>
#include <stdint.h>
#include <stdlib.h>

#include "device.h"

enum { HEIGHT = 12, WIDTH = 16, PIXELS = HEIGHT * WIDTH, CHANNELS = 32, POINTS = 4 };
// As many as 2 x 2 pooling has windows, so that all operators have outputs of one size.
enum { QUERIES = PIXELS / 4 };

typedef struct inputs {
  float map[PIXELS][CHANNELS];
  float locations[QUERIES][POINTS][2];
  int32_t pixels[QUERIES][POINTS][2];
  float weights[QUERIES][POINTS];
  float queries[QUERIES][CHANNELS];
  float keys[PIXELS][CHANNELS];
  int32_t signs[3][CHANNELS];
  float grad_output[QUERIES][CHANNELS];
} inputs;

typedef struct results {
  float output[QUERIES][CHANNELS];
  float grad_map[PIXELS][CHANNELS];
  float grad_locations[QUERIES][POINTS][2];
  float grad_weights[QUERIES][POINTS];
  float grad_queries[QUERIES][CHANNELS];
  float grad_keys[PIXELS][CHANNELS];
  uint8_t positions[QUERIES][CHANNELS];
} results;

// The map is a plane, which bilinear samples follow exactly.
static double plane(double x, double y, int channel) {
  return 1 + x + 3 * y + 0.25 * channel;
}

static float uniform(double least, double most) {
  return (float)(least + (most - least) * rand() / RAND_MAX);
}

static void draw_inputs(inputs* in) {
  for (int c = 0; c < CHANNELS; ++c) {
    // Even tokens point one way and odd ones the other, so a token collides with its own kind only.
    const float direction = uniform(-1, 1);
    for (int pixel = 0; pixel < PIXELS; ++pixel) {
      const int row = pixel / WIDTH;
      in->map[pixel][c] = (float)plane(pixel % WIDTH, row, c);
      in->keys[pixel][c] = pixel % 2 == 0 ? direction : -direction;
    }
    for (int q = 0; q < QUERIES; ++q) {
      in->queries[q][c] = 2 * in->keys[q][c];
      in->grad_output[q][c] = uniform(0, 1);
    }
    for (int round = 0; round < 3; ++round) in->signs[round][c] = rand() % 2;
  }
  for (int q = 0; q < QUERIES; ++q) {
    for (int p = 0; p < POINTS; ++p) {
      in->weights[q][p] = uniform(0, 1);
      for (int axis = 0; axis < 2; ++axis) {
        in->locations[q][p][axis] = uniform(0.1, 0.9);
        in->pixels[q][p][axis] = rand() % HEIGHT;
      }
    }
  }
}

typedef double formula(const inputs* in, int query, int channel);

static double sum_of_samples(const inputs* in, int query, int channel) {
  double sum = 0;
  for (int p = 0; p < POINTS; ++p) {
    const float* at = in->locations[query][p];
    sum += in->weights[query][p] * plane(at[0] * WIDTH - 0.5, at[1] * HEIGHT - 0.5, channel);
  }
  return sum;
}

static double sum_of_pixels(const inputs* in, int query, int channel) {
  double sum = 0;
  for (int p = 0; p < POINTS; ++p) {
    const int32_t* at = in->pixels[query][p];
    sum += in->weights[query][p] * plane(at[0], at[1], channel);
  }
  return sum;
}

static double sum_of_own_kind(const inputs* in, int query, int channel) {
  double sum = 0;
  for (int key = query % 2; key < PIXELS; key += 2) sum += in->map[key][channel];
  return sum;
}

static double last_of_window(const inputs* in, int query, int channel) {
  const int y = query / (WIDTH / 2) * 2 + 1;
  const int x = query % (WIDTH / 2) * 2 + 1;
  return in->map[y * WIDTH + x][channel];
}

static bool is_close(double got, double want) {
  return fabs(got - want) <= 1e-4 * (1 + fabs(want));
}

static void check_results(const inputs* in, const results* got, formula* want) {
  // Scaling the map scales the output, so these two products are equal.
  double through_output = 0;
  double through_map = 0;
  for (int c = 0; c < CHANNELS; ++c) {
    for (int q = 0; q < QUERIES; ++q) {
      require(is_close(got->output[q][c], want(in, q, c)), "the output is wrong");
      through_output += want(in, q, c) * in->grad_output[q][c];
    }
    for (int pixel = 0; pixel < PIXELS; ++pixel) {
      through_map += (double)in->map[pixel][c] * got->grad_map[pixel][c];
    }
  }
  require(is_close(through_map, through_output), "the map's gradient is wrong");
}

// norm(got - want) / norm(want), or 0 if they are equal.
static double relative_error(const void* got, const void* want, size_t bytes) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < bytes / sizeof(float); ++i) {
    const double wanted = ((const float*)want)[i];
    error += pow(((const float*)got)[i] - wanted, 2);
    norm += wanted * wanted;
  }
  return error == 0 ? 0 : sqrt(error / norm);
}

static void check_alike(const results* got, const results* want) {
#define CHECK_FIELD(name) \
  require(relative_error(got->name, want->name, sizeof got->name) < 2e-5, #name " differs")
  CHECK_FIELD(output);
  CHECK_FIELD(grad_map);
  CHECK_FIELD(grad_locations);
  CHECK_FIELD(grad_weights);
  CHECK_FIELD(grad_queries);
  CHECK_FIELD(grad_keys);
#undef CHECK_FIELD
}

#endif
