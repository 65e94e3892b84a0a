/* The quantizer's loops. Values are [groups, size, width], and what belongs to a group is [groups, width]. */
#include "shared.h"

enum { ROWS_AT_ONCE = 32, COLUMNS_AT_ONCE = 512 };

/* `table` may be NULL. */
static inline float nearest(float value, float scale, float low, float high, const float *restrict table) {
    if (table) {
        float wanted = 2 * (value / scale), level = table[0];
#pragma GCC unroll 15
        for (int i = 1; i < 16; i++) {
            float next = table[i];
            level = wanted > table[i - 1] + next ? next : level;
        }
        return level;
    }
    float level = rintf(value / scale);
    return level < low ? low : level > high ? high : level;
}

/* So that the loops have no branch. */
#define WITH_AND_WITHOUT(table, loop) if (table) { _Pragma("omp simd") loop } else { _Pragma("omp simd") loop }

/* The levels, or with `as_gaps` what rounding adds to each value. */
void round_groups(const float *values, const float *scales, const float *low, const float *high, const float *table,
                  float *y, count groups, count size, count width, count as_gaps) {
#pragma omp parallel for if (groups * size * width > PARALLEL_FROM)
    for (count row = 0; row < groups * size; row++) {
        count own = row * width, group = row / size * width;
        WITH_AND_WITHOUT(table, for (count i = 0; i < width; i++) {
            float level = nearest(values[own + i], scales[group + i], low[group + i], high[group + i], table);
            y[own + i] = as_gaps ? level * scales[group + i] - values[own + i] : level;
        })
    }
}

void scale_groups(const float *values, const float *scales, float *y, count groups, count size, count width) {
#pragma omp parallel for if (groups * size * width > PARALLEL_FROM)
    for (count row = 0; row < groups * size; row++) {
        count own = row * width, group = row / size * width;
#pragma omp simd
        for (count i = 0; i < width; i++) y[own + i] = values[own + i] * scales[group + i];
    }
}

/* y starts as zeros, here and in `scaled_peaks`. */
void group_dots(const float *a, const float *b, float *y, count groups, count size, count width) {
#pragma omp parallel for if (groups * size * width > PARALLEL_FROM)
    for (count group = 0; group < groups; group++)
        for (count row = group * size; row < (group + 1) * size; row++)
#pragma omp simd
            for (count i = 0; i < width; i++) y[group * width + i] += a[row * width + i] * b[row * width + i];
}

void scaled_peaks(const float *values, const float *factors, float *y, count groups, count size, count width) {
#pragma omp parallel for if (groups * size * width > PARALLEL_FROM)
    for (count group = 0; group < groups; group++)
        for (count row = group * size; row < (group + 1) * size; row++)
#pragma omp simd
            for (count i = 0; i < width; i++) {
                float value = fabsf(values[row * width + i] * factors[row]), peak = y[group * width + i];
                y[group * width + i] = value > peak ? value : peak;
            }
}

/* `levels` starts as the pull on each row, and `gaps` is scratch. All three are [rows, width], as `values` is. */
void round_in_turn(const float *values, const float *coupling, const count *groups, const float *scales,
                   const float *low, const float *high, const float *table, float *levels, float *gaps, count rows,
                   count width) {
    for (count start = 0; start < rows; start += ROWS_AT_ONCE) {
        count stop = start + ROWS_AT_ONCE < rows ? start + ROWS_AT_ONCE : rows;
        if (start)
            cblas_sgemm(ROW_MAJOR, TRANSPOSED, AS_IS, stop - start, width, start, 1, coupling + start, rows, gaps, width,
                        1, levels + start * width, width);
#pragma omp parallel for if (width > 2 * COLUMNS_AT_ONCE)
        for (count first = 0; first < width; first += COLUMNS_AT_ONCE) {
            count last = first + COLUMNS_AT_ONCE < width ? first + COLUMNS_AT_ONCE : width;
            for (count row = start; row < stop; row++) {
                count own = row * width, group = groups[row] * width;
                for (count earlier = start; earlier < row; earlier++) {
                    float share = coupling[earlier * rows + row];
#pragma omp simd
                    for (count i = first; i < last; i++) levels[own + i] += share * gaps[earlier * width + i];
                }
                float pivot = coupling[row * rows + row];
                WITH_AND_WITHOUT(table, for (count i = first; i < last; i++) {
                    float wanted = values[own + i] + levels[own + i] / pivot;
                    levels[own + i] = nearest(wanted, scales[group + i], low[group + i], high[group + i], table);
                    gaps[own + i] = values[own + i] - levels[own + i] * scales[group + i];
                })
            }
        }
    }
}

/* `grad` is [inputs, outputs]. `y` is laid out as the scales of `w` are, in tiles of 32 outputs. */
void scale_gradient(const float *grad, const Weight *w, float *y, count inputs, count outputs) {
    count groups = inputs / w->group, tiles = (outputs + 31) / 32;
#pragma omp parallel for collapse(2) if (inputs * outputs > PARALLEL_FROM)
    for (count group = 0; group < groups; group++)
        for (count tile = 0; tile < tiles; tile++) {
            count width = outputs - tile * 32 < 32 ? outputs - tile * 32 : 32, at = (tile * groups + group) * 32;
            float sums[32] = {0}, totals[32] = {0}, codes[32];
            for (count row = group * w->group; row < (group + 1) * w->group; row++) {
                const int8_t *held = (const int8_t *)w->values + (tile * inputs + row) * (w->kind == INT4 ? 16 : 32);
                if (w->kind == INT4)
                    for (int i = 0; i < 16; i++) codes[i] = ((held[i] & 15) ^ 8) - 8, codes[i + 16] = held[i] >> 4;
                else
                    for (int i = 0; i < 32; i++) codes[i] = held[i];
                const float *own = grad + row * outputs + tile * 32;
#pragma omp simd
                for (count i = 0; i < width; i++) sums[i] += own[i] * codes[i], totals[i] += own[i];
            }
            for (int i = 0; i < 32; i++) y[at + i] = sums[i] - (w->zeros ? w->zeros[at + i] * totals[i] : 0);
        }
}
