/* A whole layer for one new token a row. Between separate operators, Python would take longer than they do. */
#include "shared.h"

/* A bias may be NULL. `input_scale` is 0 for float inputs, and negative where each token has its own. */
typedef struct {
    Weight weight;
    const float *bias;
    double input_scale;
} Linear;

/* In the order of the parts of a `LayerSpec`, the norms last. The norms of the heads may be NULL. */
typedef struct {
    Linear q, k, v, o, gate, up, down;
    const float *input_norm, *mlp_norm, *q_norm, *k_norm;
    count width, inner, heads;
    double eps, query_scale, residual_scale;
} Layer;

/* As `rounded_activations`, for one token. */
static void round_to_8_bits(const float *x, float *rounded, count n, float scale) {
    if (scale < 0) {
        float peak = 0;
#pragma omp simd reduction(max : peak)
        for (count i = 0; i < n; i++) peak = fabsf(x[i]) > peak ? fabsf(x[i]) : peak;
        scale = fmaxf(peak / 127.5f, 1e-30f);
    }
    for (count i = 0; i < n; i++) {
        float level = rintf(x[i] / scale);
        rounded[i] = (level < -128 ? -128 : level > 127 ? 127 : level) * scale;
    }
}

static int project(const float *x, Linear linear, float *y, count rows, count inputs, count outputs) {
    float *rounded = NULL;
    if (linear.input_scale) {
        if (!(rounded = malloc(rows * inputs * sizeof(float)))) return 1;
        for (count at = 0; at < rows * inputs; at += inputs)
            round_to_8_bits(x + at, rounded + at, inputs, linear.input_scale);
        x = rounded;
    }
    int failed = linear.weight.kind == FLOAT32 ? few_rows(x, linear.weight.values, y, rows, inputs, outputs)
                                               : narrow_product(x, &linear.weight, y, rows, inputs, outputs, 0);
    free(rounded);
    for (count row = 0; linear.bias && row < rows; row++)
        for (count i = 0; i < outputs; i++) y[row * outputs + i] += linear.bias[i];
    return failed;
}

/* Updates `hidden` in place. The caches are as in `cached_attention`. Gives 1 if memory ran out. */
int decode_layer(float *hidden, const Layer *layer, const float *cosines, const float *sines, float *keys, float *values,
                 const count *seen, count rows, count kv_heads, count columns, count dim, count filled) {
    count width = layer->width, inner = layer->inner, heads = layer->heads;
    double eps = layer->eps;
    float residual_scale = layer->residual_scale;
    count wide = heads * dim, narrow = kv_heads * dim;
    float *x = malloc(rows * (width + 2 * (wide + narrow + inner) + heads * columns) * sizeof(float));
    if (!x) return 1;
    float *q = x + rows * width, *attended = q + rows * wide, *k = attended + rows * wide, *v = k + rows * narrow;
    float *gate = v + rows * narrow, *up = gate + rows * inner, *spare = up + rows * inner;

    rms_norm(hidden, layer->input_norm, x, spare, rows, width, eps);
    int failed = project(x, layer->q, q, rows, width, wide) | project(x, layer->k, k, rows, width, narrow) |
                 project(x, layer->v, v, rows, width, narrow);
    if (layer->q_norm) rms_norm(q, layer->q_norm, q, spare, rows * heads, dim, eps);
    if (layer->k_norm) rms_norm(k, layer->k_norm, k, spare, rows * kv_heads, dim, eps);
    rotate(q, cosines, sines, q, rows, heads, dim / 2, layer->query_scale, 1);
    rotate(k, cosines, sines, k, rows, kv_heads, dim / 2, 1, 1);
    cached_attention(q, k, v, attended, keys, values, spare, seen, rows, heads, kv_heads, columns, dim, filled);
    failed |= project(attended, layer->o, x, rows, wide, width);
    for (count i = 0; i < rows * width; i++) hidden[i] += x[i] * residual_scale;

    rms_norm(hidden, layer->mlp_norm, x, spare, rows, width, eps);
    failed |= project(x, layer->gate, gate, rows, width, inner) | project(x, layer->up, up, rows, width, inner);
    swiglu(gate, up, gate, rows * inner);
    failed |= project(gate, layer->down, x, rows, inner, width);
    for (count i = 0; i < rows * width; i++) hidden[i] += x[i] * residual_scale;
    free(x);
    return failed;
}
