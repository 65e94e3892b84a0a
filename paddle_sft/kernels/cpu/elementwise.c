#include "shared.h"

void rms_norm(const float *x, const float *weight, float *y, float *inverse_rms, count rows, count width, double eps) {
#pragma omp parallel for if (rows * width > PARALLEL_FROM)
    for (count row = 0; row < rows; row++) {
        const float *own = x + row * width;
        float inverse = inverse_rms[row] = 1 / sqrtf(dot(own, own, width) / width + (float)eps);
#pragma omp simd
        for (count i = 0; i < width; i++) y[row * width + i] = own[i] * inverse * weight[i];
    }
}

/* weight_grads is [parts, width] and zero; its rows are to be summed. */
void rms_norm_backward(const float *x, const float *weight, const float *inverse_rms, const float *grad, float *x_grad,
                       float *weight_grads, count rows, count width, count parts) {
#pragma omp parallel for if (rows * width > PARALLEL_FROM)
    for (count part = 0; part < parts; part++)
        for (count row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            const float *own = x + row * width, *g = grad + row * width;
            float inverse = inverse_rms[row], along = 0, *sums = weight_grads + part * width;
#pragma omp simd reduction(+ : along)
            for (count i = 0; i < width; i++) {
                float product = g[i] * own[i] * inverse;
                sums[i] += product;
                along += product * weight[i];
            }
            along *= inverse / width;
#pragma omp simd
            for (count i = 0; i < width; i++) x_grad[row * width + i] = (g[i] * weight[i] - own[i] * along) * inverse;
        }
}

void swiglu(const float *gate, const float *up, float *y, count n) {
#pragma omp parallel for simd if (parallel : n > PARALLEL_FROM)
    for (count i = 0; i < n; i++) y[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
}

void swiglu_backward(const float *gate, const float *up, const float *grad, float *gate_grad, float *up_grad, count n) {
#pragma omp parallel for simd if (parallel : n > PARALLEL_FROM)
    for (count i = 0; i < n; i++) {
        float sigmoid = 1 / (1 + exponential(-gate[i])), silu = gate[i] * sigmoid;
        gate_grad[i] = grad[i] * up[i] * (sigmoid + silu * (1 - sigmoid));
        up_grad[i] = grad[i] * silu;
    }
}

/* x is [tokens, heads, 2 * half], and the tables are [tokens, half]. A sign of -1 rotates back. */
void rotate(const float *x, const float *cosines, const float *sines, float *y, count tokens, count heads, count half,
            double scale, double sign) {
#pragma omp parallel for if (tokens * heads * half > PARALLEL_FROM)
    for (count head = 0; head < tokens * heads; head++) {
        count first = head * 2 * half, angles = head / heads * half;
#pragma omp simd
        for (count i = 0; i < half; i++) {
            float c = cosines[angles + i] * (float)scale, s = sines[angles + i] * (float)(scale * sign);
            float low = x[first + i], high = x[first + half + i];
            y[first + i] = low * c - high * s;
            y[first + half + i] = high * c + low * s;
        }
    }
}

/* Of equal values, the first. */
void row_argmax(const float *values, count *best, count rows, count width) {
#pragma omp parallel for if (rows * width > PARALLEL_FROM)
    for (count row = 0; row < rows; row++) {
        const float *own = values + row * width;
        float peak = largest(own, width);
        count i = 0;
        while (i < width - 1 && own[i] != peak) i++;
        best[row] = i;
    }
}

void exponentiate_rows(float *values, const float *peaks, float *totals, count rows, count width) {
#pragma omp parallel for if (rows * width > PARALLEL_FROM)
    for (count row = 0; row < rows; row++) totals[row] = exponentiate(values + row * width, width, peaks[row]);
}

void row_divergence(float *logits, float *reference, float *divergences, count rows, count width) {
#pragma omp parallel for if (rows * width > PARALLEL_FROM)
    for (count row = 0; row < rows; row++) {
        float *own = logits + row * width, *other = reference + row * width;
        float own_peak = largest(own, width), other_peak = largest(other, width);
        double own_total = 0, other_total = 0, weighted = 0;
        for (count start = 0; start < width; start += 256) {
            count stop = start + 256 < width ? start + 256 : width;
            float own_sum = 0, other_sum = 0, gaps = 0;
#pragma omp simd reduction(+ : own_sum, other_sum, gaps)
            for (count i = start; i < stop; i++) {
                float a = own[i] - own_peak, b = other[i] - other_peak;
                own_sum += own[i] = exponential(a);
                other_sum += other[i] = exponential(b);
                gaps += other[i] * (b - a);
            }
            own_total += own_sum, other_total += other_sum, weighted += gaps;
        }
        divergences[row] = weighted / other_total + log(own_total / other_total);
        float own_share = 1 / own_total, other_share = 1 / other_total;
#pragma omp simd
        for (count i = 0; i < width; i++) own[i] = own[i] * own_share - (other[i] *= other_share);
    }
}

/* `rate` and `eps` already hold the bias corrections, and `kept` is what weight decay leaves. */
void adamw(float *weight, const float *grad, float *mean, float *square, count n, double beta1, double beta2,
           double rate, double eps, double kept) {
    float b1 = beta1, b2 = beta2, rest1 = 1 - b1, rest2 = 1 - b2, r = rate, e = eps, k = kept;
#pragma omp parallel for simd if (parallel : n > PARALLEL_FROM)
    for (count i = 0; i < n; i++) {
        mean[i] = b1 * mean[i] + rest1 * grad[i];
        square[i] = b2 * square[i] + rest2 * grad[i] * grad[i];
        weight[i] = k * weight[i] - r * mean[i] / (sqrtf(square[i]) + e);
    }
}
