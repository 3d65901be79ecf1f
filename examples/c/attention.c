/* Causal attention with grouped heads on the CPU, checked against the formula. */
#include <fulmen/fulmen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 100, kHeads = 4, kKeyHeads = 2, kDim = 32 };

static float q[kTokens][kHeads][kDim];
static float k[kTokens][kKeyHeads][kDim];
static float v[kTokens][kKeyHeads][kDim];
static float out[kTokens][kHeads][kDim];

/* [batch, tokens, heads, dim], row-major. */
static fulmen_layout layout(int64_t heads) {
  const fulmen_layout result = {.dtype = FULMEN_FLOAT32,
                                .rank = 4,
                                .shape = {1, kTokens, heads, kDim},
                                .strides = {heads * kDim * kTokens, heads * kDim, kDim, 1}};
  return result;
}

static void check(fulmen_status status) {
  if (status == FULMEN_OK) return;
  fprintf(stderr, "fulmen: %s\n", fulmen_last_error());
  exit(EXIT_FAILURE);
}

static void attend(void) {
  const fulmen_problem problem = {.size = sizeof(fulmen_problem),
                                  .device = FULMEN_CPU,
                                  .q = layout(kHeads),
                                  .k = layout(kKeyHeads),
                                  .v = layout(kKeyHeads),
                                  .out = layout(kHeads),
                                  .right = {.anchor = FULMEN_BOTTOM_RIGHT, .distance = 0}};
  fulmen_plan* plan = NULL;
  check(fulmen_plan_create(&problem, &plan));

  fulmen_arguments arguments = {
      .size = sizeof(fulmen_arguments), .q = q, .k = k, .v = v, .out = out};
  check(fulmen_plan_workspace_bytes(plan, &arguments.workspace_bytes));
  arguments.workspace = malloc(arguments.workspace_bytes);
  check(fulmen_plan_run(plan, &arguments));

  free(arguments.workspace);
  fulmen_plan_destroy(plan);
}

static double by_formula(int query, int head, int channel) {
  const int key_head = head / (kHeads / kKeyHeads);
  double weights = 0;
  double sum = 0;
  for (int key = 0; key <= query; ++key) {
    double score = 0;
    for (int d = 0; d < kDim; ++d) score += (double)q[query][head][d] * k[key][key_head][d];
    const double weight = exp(score / sqrt(kDim));
    weights += weight;
    sum += weight * v[key][key_head][channel];
  }
  return sum / weights;
}

int main(void) {
  for (int t = 0; t < kTokens; ++t) {
    for (int d = 0; d < kDim; ++d) {
      for (int h = 0; h < kHeads; ++h) q[t][h][d] = (float)sin(t + 2 * h + 3 * d);
      for (int h = 0; h < kKeyHeads; ++h) k[t][h][d] = (float)cos(5 * t + h + 3 * d);
      for (int h = 0; h < kKeyHeads; ++h) v[t][h][d] = (float)sin(t * d + h);
    }
  }

  attend();

  int wrong = 0;
  double largest = 0;
  for (int t = 0; t < kTokens; ++t) {
    for (int h = 0; h < kHeads; ++h) {
      for (int d = 0; d < kDim; ++d) {
        const double error = fabs(out[t][h][d] - by_formula(t, h, d));
        largest = fmax(largest, error);
        wrong += !(error < 1e-5); /* NaN counts as wrong. */
      }
    }
  }
  printf("Fulmen %s: largest error %.1e, %d wrong values\n", fulmen_version(), largest, wrong);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
