/* Reads narrow numbers as a vector of floats. Only this file has a form for each instruction set. */
#include "shared.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__) && defined(__F16C__)
#define LANES 8
#else
#define LANES 4
#endif
#if LANES > 4
#include <immintrin.h>
#endif

/* For a function that is compiled once for each constant that it is given. */
#define SPECIALISED static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

SPECIALISED float half_at(const uint16_t *at, int kind) {
    uint32_t bits = (uint32_t)*at << 16, exponent = *at >> 10 & 31, fraction = *at & 1023;
    if (kind == FLOAT16) {
        if (!exponent) return (bits >> 31 ? -0x1p-24f : 0x1p-24f) * fraction;
        bits = (bits & 0x80000000) | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
    }
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

SPECIALISED Floats halves_at(const uint16_t *at, int kind) {
#if LANES == 16
    __m256i halves = _mm256_loadu_si256((const void *)at);
    return kind == FLOAT16 ? (Floats)_mm512_cvtph_ps(halves) : (Floats)((Bits)_mm512_cvtepu16_epi32(halves) << 16);
#elif LANES == 8
    __m128i halves = _mm_loadu_si128((const void *)at);
    return kind == FLOAT16 ? (Floats)_mm256_cvtph_ps(halves) : (Floats)((Bits)_mm256_cvtepu16_epi32(halves) << 16);
#else
    return (Floats){half_at(at, kind), half_at(at + 1, kind), half_at(at + 2, kind), half_at(at + 3, kind)};
#endif
}

SPECIALISED Ints bytes_at(const int8_t *at) {
#if LANES == 16
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)at));
#elif LANES == 8
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)at));
#else
    return (Ints){at[0], at[1], at[2], at[3]};
#endif
}

SPECIALISED Floats as_floats(Ints values) { return __builtin_convertvector(values, Floats); }

/* The lowest 4 bits, with their sign. */
SPECIALISED Floats nibbles(Ints values) {
#if LANES == 16
    Floats levels = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};
    return (Floats)_mm512_permutexvar_ps((__m512i)values, (__m512)levels);
#else
    return as_floats((Ints)((Bits)values << 28) >> 28);
#endif
}

SPECIALISED float lane_sum(Floats values) {
#if LANES == 16
    return _mm512_reduce_add_ps((__m512)values);
#else
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
#endif
}
