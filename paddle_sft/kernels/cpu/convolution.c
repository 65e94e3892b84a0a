#include "shared.h"

/* A task takes this many channels through all tokens, so that no two tasks share a sum. */
enum { CHANNELS = 512 };

static inline void add_products(float *sums, const float *a, const float *b, count n) {
#pragma omp simd
    for (count i = 0; i < n; i++) sums[i] += a[i] * b[i];
}

/* x and y are [tokens, channels], and taps is [width, channels]. A token's position says how far back its row goes. */
void convolution(const float *x, const float *taps, float *y, const count *positions, count tokens, count channels,
                 count width) {
#pragma omp parallel for if (tokens * channels > PARALLEL_FROM)
    for (count token = 0; token < tokens; token++) {
        float *sums = memset(y + token * channels, 0, channels * sizeof(float));
        for (count back = 0; back < width && back <= positions[token]; back++)
            add_products(sums, x + (token - back) * channels, taps + (width - 1 - back) * channels, channels);
    }
}

/* taps_grad is zero. */
void convolution_backward(const float *x, const float *taps, const float *grad, float *x_grad, float *taps_grad,
                          const count *positions, count tokens, count channels, count width) {
#pragma omp parallel for if (tokens * channels > PARALLEL_FROM)
    for (count first = 0; first < channels; first += CHANNELS) {
        count n = channels - first < CHANNELS ? channels - first : CHANNELS;
        for (count token = 0; token < tokens; token++) {
            count at = token * channels + first;
            memset(x_grad + at, 0, n * sizeof(float));
            for (count back = 0; back < width && back <= positions[token]; back++) {
                count read = at - back * channels, tap = (width - 1 - back) * channels + first;
                add_products(x_grad + read, grad + at, taps + tap, n);
                add_products(taps_grad + tap, grad + at, x + read, n);
            }
        }
    }
}
