/* Rounds a weight with no calibration. Each sum runs in order and nothing is fused, so every CPU gets numpy's bits. */
#if defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#else
#pragma GCC optimize("fp-contract=off")
#endif
#include "shared.h"

/* Outputs that are searched side by side. */
enum { LANES = 32 };
#define EACH_LANE _Pragma("omp simd") for (int i = 0; i < LANES; i++)

static inline float at_least(float value, float low) { return value > low ? value : low; }
static inline float at_most(float value, float high) { return value < high ? value : high; }
static inline float within(float value, float low, float high) { return at_most(at_least(value, low), high); }

/* The nearest bfloat16, and never below the smallest scale that float16 holds. */
static inline float storable(float scale) {
    union { float value; uint32_t bits; } as = {at_least(scale, 0x1p-24f)};
    as.bits = (as.bits + 0x8000) & 0xffff0000u;
    return as.value;
}

/* `x` is [size, LANES]. Levels run from `first` to `first + top`. */
static void search(const float *x, const float *importance, count size, const float *shares, count tries, float top,
                   int symmetric, float *restrict scale, float *restrict first) {
    float low[LANES] = {0}, high[LANES] = {0}, best[LANES];
    for (count j = 0; j < size; j++) EACH_LANE {
        low[i] = at_most(x[j * LANES + i], low[i]);
        high[i] = at_least(x[j * LANES + i], high[i]);
    }
    EACH_LANE best[i] = -1, scale[i] = first[i] = 0;
    for (count t = 0; t < tries; t++)
        for (int side = 0; side < (symmetric ? 1 : 2); side++) {
            float inverse[LANES], from[LANES], along[LANES] = {0}, squares[LANES] = {0};
            EACH_LANE {
                float range = symmetric ? 2 * at_least(high[i], -low[i]) : high[i] - low[i];
                inverse[i] = top / at_least(range * shares[t], 0x1p-24f);
                float centred = rintf((low[i] + high[i]) * 0.5f * inverse[i] - (top + 1) * 0.5f) + side;
                from[i] = symmetric ? -(top + 1) * 0.5f : within(centred, -top, 0);
            }
            for (count j = 0; j < size; j++) EACH_LANE {
                float level = within(rintf(x[j * LANES + i] * inverse[i]), from[i], from[i] + top);
                float weighted = level * importance[j];
                along[i] += weighted * x[j * LANES + i];
                squares[i] += weighted * level;
            }
            EACH_LANE {
                float fitted = along[i] / at_least(squares[i], 0x1p-100f), explained = fitted * along[i];
                int wins = explained > best[i];
                best[i] = wins ? explained : best[i];
                scale[i] = wins ? fitted : scale[i];
                first[i] = wins ? from[i] : first[i];
            }
        }
    EACH_LANE scale[i] = storable(scale[i]);
}

/* `weight` is [outputs, inputs]. The results have a column for each output, and rows that are `stride` apart. */
int round_by_search(const float *weight, const float *importance, const float *shares, int8_t *codes, float *scales,
                    int8_t *zeros, count outputs, count inputs, count size, count stride, count tries, count bits,
                    count symmetric) {
    float top = (1 << bits) - 1, lowest = -(1 << (bits - 1));
    int failed = 0;
#pragma omp parallel for reduction(| : failed) if (outputs * inputs > PARALLEL_FROM)
    for (count start = 0; start < outputs; start += LANES) {
        count width = outputs - start < LANES ? outputs - start : LANES;
        float *x = calloc(size * LANES, sizeof(float)), scale[LANES], first[LANES];
        failed |= !x;
        for (count group = 0; x && group < inputs / size; group++) {
            for (count i = 0; i < width; i++)
                for (count j = 0; j < size; j++) x[j * LANES + i] = weight[(start + i) * inputs + group * size + j];
            search(x, importance + group * size, size, shares, tries, top, symmetric, scale, first);
            for (count j = 0; j < size; j++) {
                int8_t row[LANES];
                EACH_LANE row[i] = (int)(within(rintf(x[j * LANES + i] / scale[i]) - first[i], 0, top) + lowest);
                memcpy(codes + (group * size + j) * stride + start, row, width);
            }
            for (count i = 0; i < width; i++) {
                scales[group * stride + start + i] = scale[i];
                zeros[group * stride + start + i] = (int)(lowest - first[i]);
            }
        }
        free(x);
    }
    return failed;
}
