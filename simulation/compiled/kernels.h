// What the kernels share. structures.py declares the first three structures again, for ctypes.

#pragma once

#include <immintrin.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef int64_t Index;

typedef struct {
    // Of its matrix. A convolution's inputs are the values in one patch.
    Index inputs, outputs;
    // Places in the vector of weights. The bias is negative if there is none.
    Index weight, bias;
    Index relu;
    // How many values it reads and gives for an example.
    Index reads, gives;
    // The rest is zero for a linear layer. layers.py describes the tables.
    Index padded, positions, window;
    const Index *places, *taps, *origins, *windows;
} Layer;

typedef struct {
    float* weights;
    // SGD's momentum or Adam's means, and Adam's squares. Null if there are none.
    float *first, *second;
    // The first `shared` weights get pull (w - anchor) + offset. Either pointer may be null.
    const float *anchor, *offset;
    Index shared;
    double pull, decay, beta1, beta2, epsilon;
    Index nesterov, decouples_decay;
    // How many steps it has taken, and the rate of the present one.
    Index steps;
    double rate;
} Optimizer;

typedef struct {
    Index count, loss;
    const Index* sizes;
    const double* rates;
    // All the steps' examples, one after another. Labels are classes or floats.
    const float* inputs;
    const void* labels;
    const float* class_weights;
    float* losses;
} Steps;

typedef __m256 Vector;
enum { LANES = 8 };

// These are called with constant counts, so that their loops unroll into registers.
#define TILE static inline __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 8") for

// Three rows by four columns fill the registers. One row alone would wait for its own results.
#define FOR_ROW_TILES(rows, tile, ...)                      \
    for (Index row = 0, left; (left = (rows) - row) > 0;) { \
        if (left == 1)                                      \
            tile(1, row, __VA_ARGS__), row += 1;            \
        else if (left == 2 || left == 4)                    \
            tile(2, row, __VA_ARGS__), row += 2;            \
        else                                                \
            tile(3, row, __VA_ARGS__), row += 3;            \
    }

static inline Index least(Index a, Index b) { return a < b ? a : b; }

// Adds the sum of each vector's lanes to one of the first `count` values.
TILE void add_sums(float* values, Index count, const Vector four[4]) {
    Vector halves =
        _mm256_hadd_ps(_mm256_hadd_ps(four[0], four[1]), _mm256_hadd_ps(four[2], four[3]));
    __m128 sums = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
    if (count >= 4)
        _mm_storeu_ps(values, _mm_loadu_ps(values) + sums);
    else
        for (Index i = 0; i < count; i++) values[i] += sums[i];
}

// Or the compiler would load it anew for each use.
TILE Vector in_register(Vector value) {
    __asm__("" : "+x"(value));
    return value;
}
