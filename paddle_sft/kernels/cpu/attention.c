#include "shared.h"

/* Attention takes one head of one segment at a time, and of that a block of queries, whose scores stay in the cache. */
enum { QUERIES = 64 };

typedef struct {
    count first_query, queries, first_key, keys;
} Block;

static inline count first_seen(count query, count window) { return window && query >= window ? query - window + 1 : 0; }

static inline Block block_at(count start, count length, count window, count causal) {
    count stop = start + QUERIES < length ? start + QUERIES : length, first_key = first_seen(start, window);
    return (Block){start, stop - start, first_key, (causal ? stop : length) - first_key};
}

/* Turns a block's scores into weights. */
static void softmax(float *scores, Block block, count window, count causal) {
    for (count row = 0; row < block.queries; row++) {
        float *own = scores + row * block.keys;
        count query = block.first_query + row, low = first_seen(query, window) - block.first_key;
        count high = causal ? query + 1 - block.first_key : block.keys;
        float share = 1 / exponentiate(own + low, high - low, largest(own + low, high - low));
#pragma omp simd
        for (count i = low; i < high; i++) own[i] *= share;
        memset(own, 0, low * sizeof(float));
        memset(own + high, 0, (block.keys - high) * sizeof(float));
    }
}

/* q and y are [tokens, heads, dim]; k and v are [tokens, kv_heads, dim]. Gives 1 if memory ran out. */
int attention(const float *q, const float *k, const float *v, float *y, const count *edges, count segments, count heads,
              count kv_heads, count dim, count window, count causal) {
    int failed = 0, wide = heads * dim, narrow = kv_heads * dim;
#pragma omp parallel for schedule(static, 1) reduction(| : failed) if (edges[segments] * wide > PARALLEL_FROM)
    for (count task = 0; task < segments * heads; task++) {
        count head = task % heads, first = edges[task / heads], length = edges[task / heads + 1] - first;
        float *scores = aligned_alloc(64, QUERIES * length * sizeof(float));
        failed |= !scores;
        for (count start = 0; scores && start < length; start += QUERIES) {
            Block b = block_at(start, length, window, causal);
            count at = (first + start) * wide + head * dim;
            count seen = (first + b.first_key) * narrow + head / (heads / kv_heads) * dim;
            cblas_sgemm(ROW_MAJOR, AS_IS, TRANSPOSED, b.queries, b.keys, dim, 1, q + at, wide, k + seen, narrow, 0,
                        scores, b.keys);
            softmax(scores, b, window, causal);
            cblas_sgemm(ROW_MAJOR, AS_IS, AS_IS, b.queries, dim, b.keys, 1, scores, b.keys, v + seen, narrow, 0, y + at,
                        wide);
        }
        free(scores);
    }
    return failed;
}

/* The weights are computed again. by_head is zeros for two arrays like q, so that no two tasks share a sum. */
int attention_backward(const float *q, const float *k, const float *v, const float *grad, float *q_grad, float *k_grad,
                       float *v_grad, float *by_head, const count *edges, count segments, count heads, count kv_heads,
                       count dim, count window, count causal) {
    int failed = 0, wide = heads * dim, narrow = kv_heads * dim, group = heads / kv_heads;
    float *k_grads = by_head, *v_grads = by_head + edges[segments] * wide;
#pragma omp parallel for schedule(static, 1) reduction(| : failed) if (edges[segments] * wide > PARALLEL_FROM)
    for (count task = 0; task < segments * heads; task++) {
        count head = task % heads, first = edges[task / heads], length = edges[task / heads + 1] - first;
        float *weights = aligned_alloc(64, 2 * QUERIES * length * sizeof(float));
        failed |= !weights;
        for (count start = 0; weights && start < length; start += QUERIES) {
            Block b = block_at(start, length, window, causal);
            float *score_grads = weights + QUERIES * length;
            count at = (first + start) * wide + head * dim, own = (first + b.first_key) * wide + head * dim;
            count seen = (first + b.first_key) * narrow + head / (heads / kv_heads) * dim;
            cblas_sgemm(ROW_MAJOR, AS_IS, TRANSPOSED, b.queries, b.keys, dim, 1, q + at, wide, k + seen, narrow, 0,
                        weights, b.keys);
            softmax(weights, b, window, causal);
            cblas_sgemm(ROW_MAJOR, TRANSPOSED, AS_IS, b.keys, dim, b.queries, 1, weights, b.keys, grad + at, wide, 1,
                        v_grads + own, wide);
            cblas_sgemm(ROW_MAJOR, AS_IS, TRANSPOSED, b.queries, b.keys, dim, 1, grad + at, wide, v + seen, narrow, 0,
                        score_grads, b.keys);
            for (count row = 0; row < b.queries; row++) {
                float *w = weights + row * b.keys, *g = score_grads + row * b.keys, mean = dot(w, g, b.keys);
#pragma omp simd
                for (count i = 0; i < b.keys; i++) g[i] = w[i] * (g[i] - mean);
            }
            cblas_sgemm(ROW_MAJOR, AS_IS, AS_IS, b.queries, dim, b.keys, 1, score_grads, b.keys, k + seen, narrow, 0,
                        q_grad + at, wide);
            cblas_sgemm(ROW_MAJOR, TRANSPOSED, AS_IS, b.keys, dim, b.queries, 1, score_grads, b.keys, q + at, wide, 1,
                        k_grads + own, wide);
        }
        free(weights);
    }
#pragma omp parallel for if (edges[segments] * wide > PARALLEL_FROM)
    for (count head = 0; head < edges[segments] * kv_heads; head++)
        for (count member = 0; member < group; member++)
            for (count i = head * dim, j = (head * group + member) * dim; i < (head + 1) * dim; i++, j++) {
                k_grad[i] = (member ? k_grad[i] : 0) + k_grads[j];
                v_grad[i] = (member ? v_grad[i] : 0) + v_grads[j];
            }
    return failed;
}

/* One new token a row. Its k and v go into column `filled - 1` of the caches, which are [rows, kv_heads, columns, dim].
   A row attends to the last seen[row] of the filled columns. `scores` is room for [rows, heads, columns]. */
void cached_attention(const float *q, const float *k, const float *v, float *y, float *keys, float *values,
                      float *scores, const count *seen, count rows, count heads, count kv_heads, count columns,
                      count dim, count filled) {
    for (count own = 0; own < rows * kv_heads; own++) {
        memcpy(keys + (own * columns + filled - 1) * dim, k + own * dim, dim * sizeof(float));
        memcpy(values + (own * columns + filled - 1) * dim, v + own * dim, dim * sizeof(float));
    }
#pragma omp parallel for if (rows * heads * filled * dim > PARALLEL_FROM)
    for (count head = 0; head < rows * heads; head++) {
        count length = seen[head / heads], first = (head / (heads / kv_heads) * columns + filled - length) * dim;
        float *weights = scores + head * columns, *sum = memset(y + head * dim, 0, dim * sizeof(float));
        for (count token = 0; token < length; token++) weights[token] = dot(q + head * dim, keys + first + token * dim, dim);
        float share = 1 / exponentiate(weights, length, largest(weights, length));
        for (count token = 0; token < length; token++) {
            float weight = weights[token] * share;
#pragma omp simd
            for (count i = 0; i < dim; i++) sum[i] += weight * values[first + token * dim + i];
        }
    }
}
