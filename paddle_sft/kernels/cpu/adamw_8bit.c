/* adamw_8bit.py describes the codes. */
#include "shared.h"

enum { BLOCK = 256 };
static const float TINY = 1e-30f;

static void thresholds(float *of_place, float shift) {
    for (int i = 0; i < BLOCK; i++) {
        float turns = i * (167.0f / BLOCK) + shift;
        of_place[i] = turns - floorf(turns);
    }
}

static inline uint8_t code_of(float level, float most) { return (int)(level < 0 ? 0 : level > most ? most : level); }

void adamw_8bit(float *weight, const float *grad, uint8_t *directions, float *direction_scales, uint8_t *roots,
                float *root_scales, count n, double beta1, double beta2, double rate, double eps, double kept,
                double direction_shift, double root_shift) {
    float b1 = beta1, b2 = beta2, rest1 = 1 - beta1, rest2 = 1 - beta2, r = rate, e = eps, k = kept;
    float first[BLOCK], second[BLOCK];
    thresholds(first, direction_shift);
    thresholds(second, root_shift);
#pragma omp parallel for if (n > PARALLEL_FROM)
    for (count block = 0; block < (n + BLOCK - 1) / BLOCK; block++) {
        count start = block * BLOCK, size = n - start < BLOCK ? n - start : BLOCK;
        uint8_t *restrict direction_codes = directions + start, *restrict root_codes = roots + start;
        float direction[BLOCK], root[BLOCK], change[BLOCK], padded[BLOCK];
        const float *g = grad + start;
        if (size < BLOCK) g = memcpy(memset(padded, 0, sizeof padded), g, size * sizeof *g);
        float direction_scale = direction_scales[block], root_scale = root_scales[block], widest = 0, highest = 0;
#pragma omp simd reduction(max : widest, highest)
        for (int i = 0; i < BLOCK; i++) {
            float x = (direction_codes[i] - 127) * (1.0f / 127), level = (root_codes[i] + 1) * (1.0f / 256);
            float before = (level * level) * (level * level) * root_scale;
            float mean = x * fabsf(x) * direction_scale * before * b1 + g[i] * rest1;
            float now = root[i] = sqrtf(before * before * b2 + g[i] * g[i] * rest2);
            float ratio = mean / (now > TINY ? now : TINY);
            direction[i] = ratio = now > 0 ? ratio : 0;
            change[i] = mean / (now + e) * r;
            widest = fabsf(ratio) > widest ? fabsf(ratio) : widest;
            highest = now > highest ? now : highest;
        }
#pragma omp simd
        for (count i = 0; i < size; i++) weight[start + i] = k * weight[start + i] - change[i];
        direction_scales[block] = widest, root_scales[block] = highest;
        float per_widest = 1 / fmaxf(widest, TINY), per_highest = 1 / fmaxf(highest, TINY);
#pragma omp simd
        for (int i = 0; i < BLOCK; i++) {
            float x = copysignf(sqrtf(fabsf(direction[i]) * per_widest), direction[i]);
            direction_codes[i] = code_of(x * 127 + first[i] + 127, 254);
            root_codes[i] = code_of(sqrtf(sqrtf(root[i] * per_highest)) * 256 + second[i] - 1, 255);
        }
    }
}
