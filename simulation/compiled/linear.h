// Linear layers. Values have a row for each example.

#include "optimizer.h"

// The values from `at` on. If they are the last of a row, `rest` says which lanes there are.
TILE Vector load(const float* row, Index at, const __m256i* rest) {
    return rest ? _mm256_maskload_ps(row + at, *rest) : _mm256_loadu_ps(row + at);
}

TILE void multiply(int examples, Vector sums[3][4], const float* inputs, Index width,
                   const float* rows[4], Index at, const __m256i* rest) {
    Vector given[3];
    UNROLLED_FOR (int e = 0; e < examples; e++) given[e] = load(inputs + e * width, at, rest);
    UNROLLED_FOR (int u = 0; u < 4; u++) {
        const Vector weights = in_register(load(rows[u], at, rest));
        UNROLLED_FOR (int e = 0; e < examples; e++) sums[e][u] += given[e] * weights;
    }
}

// Adds some examples' inner products with four rows of the matrix to their outputs.
TILE void inner_products(int examples, Index example, const Layer* layer, const float* matrix,
                         Index unit, const float* inputs, float* outputs) {
    const Index width = layer->inputs, whole = width - width % LANES;
    const float *rows[4], *own = inputs + example * width;
    Vector sums[3][4] = {0};
    UNROLLED_FOR (int u = 0; u < 4; u++)
        rows[u] = matrix + least(unit + u, layer->outputs - 1) * width;
    for (Index at = 0; at < whole; at += LANES)
        multiply(examples, sums, own, width, rows, at, NULL);
    if (whole < width) {
        const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
        const __m256i rest = _mm256_cmpgt_epi32(_mm256_set1_epi32(width - whole), lanes);
        multiply(examples, sums, own, width, rows, whole, &rest);
    }
    UNROLLED_FOR (int e = 0; e < examples; e++)
        add_sums(outputs + (example + e) * layer->outputs + unit, layer->outputs - unit, sums[e]);
}

static void linear_forward(const Layer* layer, const float* weights, Index examples,
                           const float* inputs, float* outputs) {
    const Index units = layer->outputs;
    for (Index e = 0; e < examples; e++)
        for (Index u = 0; u < units; u++)
            outputs[e * units + u] = layer->bias < 0 ? 0 : weights[layer->bias + u];
    for (Index unit = 0; unit < units; unit += 4)
        FOR_ROW_TILES(examples, inner_products, layer, weights + layer->weight, unit, inputs,
                      outputs);
    // Written so that NaN stays NaN.
    if (layer->relu)
        for (Index i = 0; i < examples * units; i++) outputs[i] = outputs[i] < 0 ? 0 : outputs[i];
}

// So many rows fit the registers.
enum { MOST_TERMS = 8 };

typedef struct {
    float factor;
    const float* row;
} Term;

TILE void add_few_terms(int count, float* to, const Term* terms, Index width) {
    Vector factors[MOST_TERMS];
    const float* rows[MOST_TERMS];
    UNROLLED_FOR (int t = 0; t < count; t++)
        factors[t] = _mm256_set1_ps(terms[t].factor), rows[t] = terms[t].row;
    Index at = 0;
    for (; at + LANES <= width; at += LANES) {
        Vector sum = _mm256_loadu_ps(to + at);
        UNROLLED_FOR (int t = 0; t < count; t++) sum += factors[t] * _mm256_loadu_ps(rows[t] + at);
        _mm256_storeu_ps(to + at, sum);
    }
    for (Index lane = 0; lane < width % LANES; lane++)
        for (int t = 0; t < count; t++) to[at + lane] += terms[t].factor * rows[t][at + lane];
}

// Adds a combination of rows to `to`. After a ReLU most factors are zero, and those cost nothing.
static void add_rows(float* to, float scale, const float* factors, Index stride, Index count,
                     const float* rows, Index width, Term* terms) {
    Index found = 0;
    for (Index i = 0; i < count; i++) {
        terms[found] = (Term){scale * factors[i * stride], rows + i * width};
        found += factors[i * stride] != 0;
    }
    for (; found >= MOST_TERMS; found -= MOST_TERMS, terms += MOST_TERMS)
        add_few_terms(MOST_TERMS, to, terms, width);
    UNROLLED_FOR (int few = 1; few < MOST_TERMS; few++)
        if (found == few) add_few_terms(few, to, terms, width);
}

// Steps the layer, given the gradient by its outputs. Fills in that by its inputs, if it is wanted.
static void linear_backward(const Layer* layer, const Step* step, Index examples,
                            const float* inputs, const float* outputs, float* by_outputs,
                            float* by_inputs, float* gradient, Term* terms) {
    const Index width = layer->inputs, units = layer->outputs;
    float* matrix = step->of->weights + layer->weight;
    if (layer->relu)
        for (Index i = 0; i < examples * units; i++)
            by_outputs[i] = outputs[i] <= 0 ? 0 : by_outputs[i];
    for (Index e = 0; by_inputs && e < examples; e++) {
        memset(by_inputs + e * width, 0, width * sizeof(float));
        add_rows(by_inputs + e * width, 1, by_outputs + e * units, 1, units, matrix, width, terms);
    }
    for (Index u = 0; u < units; u++) {
        float* to =
            step->is_plain ? matrix + u * width : memset(gradient, 0, width * sizeof(float));
        const float scale = step->is_plain ? -step->step_size : 1;
        add_rows(to, scale, by_outputs + u, units, examples, inputs, width, terms);
        if (!step->is_plain) update(step, layer->weight + u * width, gradient, width);
    }
    if (layer->bias < 0) return;
    memset(gradient, 0, units * sizeof(float));
    for (Index e = 0; e < examples; e++) add_multiple(gradient, 1, by_outputs + e * units, units);
    update(step, layer->bias, gradient, units);
}
