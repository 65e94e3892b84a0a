/* float32 operators on contiguous arrays. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t count;

/* From the MKL that Paddle ships. Inside a parallel loop it uses one thread. */
void cblas_sgemm(int layout, int op_a, int op_b, int m, int n, int k, float alpha, const float *a, int lda,
                 const float *b, int ldb, float beta, float *c, int ldc);
enum { ROW_MAJOR = 101, AS_IS = 111, TRANSPOSED = 112 };

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4 };

/* Only integers have scales, each for `group` inputs. Their zeros may be NULL. */
typedef struct {
    const void *values;
    const float *scales;
    const int8_t *zeros;
    count kind, group;
} Weight;

/* What `decode_layer` is made of. The first three may write over their first argument. */
void rms_norm(const float *x, const float *weight, float *y, float *inverse_rms, count rows, count width, double eps);
void swiglu(const float *gate, const float *up, float *y, count n);
void rotate(const float *x, const float *cosines, const float *sines, float *y, count tokens, count heads, count half,
            double scale, double sign);
int few_rows(const float *x, const float *w, float *y, count rows, count inputs, count outputs);
int narrow_product(const float *x, const Weight *w, float *y, count rows, count inputs, count outputs,
                   count transposed);
void cached_attention(const float *q, const float *k, const float *v, float *y, float *keys, float *values,
                      float *scores, const count *seen, count rows, count heads, count kv_heads, count columns,
                      count dim, count filled);

/* Below this many values, waking the other threads costs more than it saves. */
enum { PARALLEL_FROM = 1 << 15 };

/* expf as arithmetic that a compiler can vectorise, within 2 units in the last place. NaN stays NaN. */
static inline float exponential(float x) {
    float clamped = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
    float shifted = clamped * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
    float r = clamped - whole * 0.693145752f - whole * 1.42860677e-6f;
    float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    float series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * tail))), power;
    uint32_t bits;
    memcpy(&bits, &shifted, 4);
    bits = (bits + 127) << 23;
    memcpy(&power, &bits, 4);
    return x < -87.0f ? 0.0f : series * power;
}

static inline float dot(const float *a, const float *b, count n) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (count i = 0; i < n; i++) sum += a[i] * b[i];
    return sum;
}

static inline float largest(const float *values, count n) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (count i = 0; i < n; i++) peak = values[i] > peak ? values[i] : peak;
    return peak;
}

/* values = exp(values - peak). The sum goes by blocks, since one long float sum loses its small terms. */
static inline float exponentiate(float *values, count n, float peak) {
    double total = 0;
    for (count start = 0; start < n; start += 256) {
        count stop = start + 256 < n ? start + 256 : n;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (count i = start; i < stop; i++) sum += values[i] = exponential(values[i] - peak);
        total += sum;
    }
    return (float)total;
}
