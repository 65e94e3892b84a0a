/* Products of float32 rows with a weight of 16-bit floats or of integers, which is never whole in float32. */
#include "widening.h"

/* Integers are [tiles, inputs, TILE], so a tile's outputs are one run of memory. At 4 bits a byte holds an output
   and the one HALF further on. Scales and zeros are [tiles, groups, TILE]. */
enum { TILE = 32, HALF = TILE / 2 };
/* Up to these numbers of rows a weight is widened in registers, and beyond them a panel at a time for MKL. */
enum { STREAMED_HALVES = 4, STREAMED_INTEGERS = LANES == 16 ? 96 : LANES == 8 ? 16 : 4 };
/* How many rows' sums fit in the registers. */
enum { ROWS = LANES == 16 ? 8 : 4 };
/* A panel gives up to WIDTH columns of the result, and sums over up to DEPTH. */
enum { WIDTH = 512, DEPTH = 384 };
/* In bytes. The CPU's own prefetching stops at the end of each page. */
enum { AHEAD = 4096, STREAMS = 4 };

int omp_get_max_threads(void);

static inline count least(count a, count b) { return a < b ? a : b; }
static inline count pieces(count total, count size) { return (total + size - 1) / size; }
SPECIALISED count bytes_per_input(int kind) { return kind == INT4 ? HALF : TILE; }

/* LANES outputs of one input, or with `upper` those HALF further on. */
SPECIALISED Floats codes_at(const int8_t *at, int upper, int kind) {
    if (kind == INT8) return as_floats(bytes_at(at + upper * HALF));
    return upper ? as_floats(bytes_at(at) >> 4) : nibbles(bytes_at(at));
}

/* Adds one input's products. */
SPECIALISED void add_input(Floats sums[][2], const float *x, count inputs, const int8_t *codes, int rows, int kind) {
    Floats lower = codes_at(codes, 0, kind), upper = codes_at(codes, 1, kind);
#pragma GCC unroll 8
    for (int row = 0; row < rows; row++)
        sums[row][0] += x[row * inputs] * lower, sums[row][1] += x[row * inputs] * upper;
}

/* One tile for `rows` rows, into y [rows, TILE]. A group's scale and zero are applied to its sum, for which
   `x_sums` [rows, groups] has the sums of the inputs. */
SPECIALISED void tile_product(const float *x, const float *x_sums, Weight w, count tile, float *y, count inputs,
                              int rows, int kind) {
    count groups = inputs / w.group, step = bytes_per_input(kind);
    /* A lone row takes turns between several sums, or each addition would wait for the one before. */
    int chains = rows == 1 ? 4 : 1;
    memset(y, 0, rows * TILE * sizeof(float));
    for (count group = 0; group < groups; group++)
        for (int lane = 0; lane < HALF; lane += LANES) {
            const int8_t *codes = (const int8_t *)w.values + tile * inputs * step + lane;
            count k = group * w.group, stop = k + w.group, own = (tile * groups + group) * TILE + lane;
            __builtin_prefetch(w.scales + own + 4 * TILE), __builtin_prefetch(w.scales + own + 4 * TILE + HALF);
            Floats sums[ROWS][2] = {0};
            for (; rows == 1 && k + 4 <= stop; k += 4) {
                for (count line = 0; line < 4 * step; line += 64)
                    __builtin_prefetch(codes + k * step + line + AHEAD, 0, 2);
#pragma GCC unroll 4
                for (int i = 0; i < 4; i++) add_input(sums + i, x + k + i, inputs, codes + (k + i) * step, 1, kind);
            }
            for (; k < stop; k++) {
                __builtin_prefetch(codes + k * step + AHEAD, 0, 2);
                add_input(sums, x + k, inputs, codes + k * step, rows, kind);
            }
#pragma GCC unroll 4
            for (int i = 1; i < chains; i++) sums[0][0] += sums[i][0], sums[0][1] += sums[i][1];
#pragma GCC unroll 8
            for (int row = 0; row < rows; row++)
#pragma GCC unroll 2
                for (int upper = 0; upper < 2; upper++) {
                    Floats sum = sums[row][upper], scales = *(const Floats *)(w.scales + own + upper * HALF);
                    if (w.zeros)
                        sum -= x_sums[row * groups + group] * as_floats(bytes_at(w.zeros + own + upper * HALF));
                    *(Floats *)(y + row * TILE + lane + upper * HALF) += sum * scales;
                }
        }
}

SPECIALISED void tile_for_all_rows(const float *x, const float *x_sums, Weight w, count tile, float *y, count rows,
                                   count inputs, count outputs, int kind) {
    float found[ROWS * TILE];
    for (count first = 0, taken; first < rows; first += taken) {
        const float *own = x + first * inputs, *own_sums = x_sums + first * (inputs / w.group);
        if (rows - first >= ROWS) tile_product(own, own_sums, w, tile, found, inputs, taken = ROWS, kind);
        else if (rows - first >= 3) tile_product(own, own_sums, w, tile, found, inputs, taken = 3, kind);
        else tile_product(own, own_sums, w, tile, found, inputs, taken = 1, kind);
        for (count row = 0; row < taken; row++)
            memcpy(y + (first + row) * outputs + tile * TILE, found + row * TILE,
                   least(TILE, outputs - tile * TILE) * sizeof(float));
    }
}

static int stream_integers(const float *x, Weight w, float *y, count rows, count inputs, count outputs) {
    count sums = rows * (inputs / w.group);
    float *x_sums = malloc(sums * sizeof(float));
    if (!x_sums) return 1;
    for (count i = 0; w.zeros && i < sums; i++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (count k = 0; k < w.group; k++) sum += x[i * w.group + k];
        x_sums[i] = sum;
    }
#pragma omp parallel for if (inputs * outputs > PARALLEL_FROM)
    for (count tile = 0; tile < pieces(outputs, TILE); tile++)
        if (w.kind == INT4) tile_for_all_rows(x, x_sums, w, tile, y, rows, inputs, outputs, INT4);
        else tile_for_all_rows(x, x_sums, w, tile, y, rows, inputs, outputs, INT8);
    free(x_sums);
    return 0;
}

/* A thread reads STREAMS distant rows of a matrix at once. Past the last row, it repeats that one. */
static inline count stream_row(count first, int stream, count total) {
    return least(first + stream * pieces(total, STREAMS), total - 1);
}

/* sum += x w, over the inputs `stream_row(first)`. */
SPECIALISED void add_halves(const float *x, const uint16_t *w, float *sum, count first, count inputs, count outputs,
                            int kind) {
    const uint16_t *own[STREAMS];
    float factors[STREAMS];
    for (int i = 0; i < STREAMS; i++) {
        own[i] = w + stream_row(first, i, inputs) * outputs;
        factors[i] = first + i * pieces(inputs, STREAMS) < inputs ? x[stream_row(first, i, inputs)] : 0;
    }
    count n = 0;
    for (; n + LANES <= outputs; n += LANES) {
        Floats total = *(Floats *)(sum + n);
        for (int i = 0; i < STREAMS; i++) {
            __builtin_prefetch((const char *)(own[i] + n) + AHEAD / 2, 0, 2);
            total += factors[i] * halves_at(own[i] + n, kind);
        }
        *(Floats *)(sum + n) = total;
    }
    for (; n < outputs; n++)
        for (int i = 0; i < STREAMS; i++) sum[n] += factors[i] * half_at(own[i] + n, kind);
}

/* Each thread sums over its own inputs. */
static int stream_halves(const float *x, Weight w, float *y, count rows, count inputs, count outputs) {
    count parts = inputs * outputs > PARALLEL_FROM ? omp_get_max_threads() : 1, gap = pieces(inputs, STREAMS);
    count size = rows * outputs, spacing = (pieces(size, 16) + 2) * 16;
    float *sums = aligned_alloc(64, parts * spacing * sizeof(float));
    if (!sums) return 1;
#pragma omp parallel for if (parts > 1)
    for (count part = 0; part < parts; part++) {
        float *own = memset(sums + part * spacing, 0, size * sizeof(float));
        for (count k = gap * part / parts; k < gap * (part + 1) / parts; k++)
            for (count row = 0; row < rows; row++)
                if (w.kind == FLOAT16)
                    add_halves(x + row * inputs, w.values, own + row * outputs, k, inputs, outputs, FLOAT16);
                else
                    add_halves(x + row * inputs, w.values, own + row * outputs, k, inputs, outputs, BFLOAT16);
    }
    memcpy(y, sums, size * sizeof(float));
    for (count part = 1; part < parts; part++)
        for (count i = 0; i < size; i++) y[i] += sums[part * spacing + i];
    free(sums);
    return 0;
}

/* The outputs `stream_row(first)` of x w', where w is [outputs, inputs]. */
SPECIALISED void dot_halves(const float *x, const uint16_t *w, float *y, count first, count inputs, count outputs,
                            int kind) {
    const uint16_t *own[STREAMS];
    Floats sums[STREAMS] = {0};
    for (int i = 0; i < STREAMS; i++) own[i] = w + stream_row(first, i, outputs) * inputs;
    count k = 0;
    for (; k + LANES <= inputs; k += LANES)
        for (int i = 0; i < STREAMS; i++) {
            __builtin_prefetch((const char *)(own[i] + k) + AHEAD / 2, 0, 2);
            sums[i] += *(const Floats *)(x + k) * halves_at(own[i] + k, kind);
        }
    for (int i = 0; i < STREAMS && first + i * pieces(outputs, STREAMS) < outputs; i++) {
        float sum = lane_sum(sums[i]);
        for (count rest = k; rest < inputs; rest++) sum += x[rest] * half_at(own[i] + rest, kind);
        y[stream_row(first, i, outputs)] = sum;
    }
}

static int stream_halves_transposed(const float *x, Weight w, float *y, count rows, count inputs, count outputs) {
#pragma omp parallel for if (inputs * outputs > PARALLEL_FROM)
    for (count n = 0; n < pieces(outputs, STREAMS); n++)
        for (count row = 0; row < rows; row++)
            if (w.kind == FLOAT16)
                dot_halves(x + row * inputs, w.values, y + row * outputs, n, inputs, outputs, FLOAT16);
            else
                dot_halves(x + row * inputs, w.values, y + row * outputs, n, inputs, outputs, BFLOAT16);
    return 0;
}

/* Some rows and columns of a weight as it is stored. `left` is a multiple of TILE. */
typedef struct {
    count top, rows, left, columns;
} Panel;

SPECIALISED void widen_halves(const uint16_t *w, count columns, Panel p, float *into, count spacing, int kind) {
    for (count row = 0; row < p.rows; row++, into += spacing) {
        const uint16_t *own = w + (p.top + row) * columns + p.left;
        count n = 0;
        for (; n + LANES <= p.columns; n += LANES) {
            __builtin_prefetch(own + n + 4 * columns, 0, 2);
            *(Floats *)(into + n) = halves_at(own + n, kind);
        }
        for (; n < p.columns; n++) into[n] = half_at(own + n, kind);
    }
}

/* Writes whole tiles. */
SPECIALISED void widen_integers(Weight w, count inputs, Panel p, float *into, count spacing, int kind) {
    count groups = inputs / w.group, step = bytes_per_input(kind), bottom = p.top + p.rows;
    for (count column = 0; column < p.columns; column += TILE)
        for (count group = p.top / w.group; group * w.group < bottom; group++)
            for (int lane = 0; lane < HALF; lane += LANES) {
                count tile = (p.left + column) / TILE, own = (tile * groups + group) * TILE + lane;
                const int8_t *codes = (const int8_t *)w.values + tile * inputs * step + lane;
                Floats scales[2], zeros[2] = {0};
                for (int upper = 0; upper < 2; upper++) {
                    scales[upper] = *(const Floats *)(w.scales + own + upper * HALF);
                    if (w.zeros) zeros[upper] = as_floats(bytes_at(w.zeros + own + upper * HALF));
                }
                count stop = least(bottom, (group + 1) * w.group);
                for (count k = group * w.group < p.top ? p.top : group * w.group; k < stop; k++) {
                    __builtin_prefetch(codes + (inputs + k) * step, 0, 2);
                    for (int upper = 0; upper < 2; upper++)
                        *(Floats *)(into + (k - p.top) * spacing + column + lane + upper * HALF) =
                            (codes_at(codes + k * step, upper, kind) - zeros[upper]) * scales[upper];
                }
            }
}

static void widen(Weight w, count rows, count columns, Panel p, float *into, count spacing) {
    if (w.kind == INT4) widen_integers(w, rows, p, into, spacing, INT4);
    else if (w.kind == INT8) widen_integers(w, rows, p, into, spacing, INT8);
    else if (w.kind == FLOAT16) widen_halves(w.values, columns, p, into, spacing, FLOAT16);
    else widen_halves(w.values, columns, p, into, spacing, BFLOAT16);
}

/* Of `parts` nearly equal ones, in whole tiles. */
static inline count part_size(count total, count parts) { return pieces(pieces(total, parts), TILE) * TILE; }

/* Each thread has its own columns of the result, and its own panel, which stays in its cache. */
static int by_panels(const float *x, Weight w, float *y, count rows, count inputs, count outputs, count transposed) {
    count threads = rows * inputs * outputs > 8 * PARALLEL_FROM ? omp_get_max_threads() : 1;
    count width = part_size(outputs, pieces(outputs, WIDTH * threads) * threads);
    count depth = part_size(inputs, pieces(inputs, DEPTH));
    /* Never a power of two, at which the rows would compete for the same places in the cache. */
    count spacing = (transposed ? depth : width) + 16;
    int failed = 0;
#pragma omp parallel reduction(| : failed) if (threads > 1)
    {
        float *panel = aligned_alloc(64, (transposed ? width : depth) * spacing * sizeof(float));
        failed = !panel;
#pragma omp for
        for (count n = 0; n < outputs; n += width)
            for (count k = 0; panel && k < inputs; k += depth) {
                count wide = least(width, outputs - n), deep = least(depth, inputs - k);
                if (transposed) widen(w, outputs, inputs, (Panel){n, wide, k, deep}, panel, spacing);
                else widen(w, inputs, outputs, (Panel){k, deep, n, wide}, panel, spacing);
                cblas_sgemm(ROW_MAJOR, AS_IS, transposed ? TRANSPOSED : AS_IS, rows, wide, deep, 1, x + k, inputs,
                            panel, spacing, k > 0, y + n, outputs);
            }
        free(panel);
    }
    return failed;
}

/* y = x w, where w is [inputs, outputs], or if `transposed` [outputs, inputs]. Gives 1 if memory ran out. */
int narrow_product(const float *x, const Weight *w, float *y, count rows, count inputs, count outputs,
                   count transposed) {
    int integers = w->kind == INT4 || w->kind == INT8;
    if (integers && !transposed && rows <= STREAMED_INTEGERS) return stream_integers(x, *w, y, rows, inputs, outputs);
    if (!integers && rows <= STREAMED_HALVES)
        return (transposed ? stream_halves_transposed : stream_halves)(x, *w, y, rows, inputs, outputs);
    return by_panels(x, *w, y, rows, inputs, outputs, transposed);
}
