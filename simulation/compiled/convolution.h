// A convolution with the max pool and the ReLU after it.
//
// Each lane of a vector holds another example, so few channels waste nothing. The patches are never
// copied out: tap t at position p is the padded input's value number taps[t] + origins[p].

#include "kernels.h"

// Adds the products of some channels' weights with four positions' patches to their sums.
TILE void products_with_patches(int channels, Index channel, const Layer* layer,
                                const float* matrix, Index position, const Vector* padded,
                                Vector* sums) {
    const Index taps = layer->inputs, positions = layer->positions;
    const Vector* patches[4];
    Vector found[3][4] = {0};
    UNROLLED_FOR (int p = 0; p < 4; p++)
        patches[p] = padded + layer->origins[least(position + p, positions - 1)];
    for (Index t = 0; t < taps; t++) {
        Vector weights[3];
        UNROLLED_FOR (int c = 0; c < channels; c++)
            weights[c] = _mm256_set1_ps(matrix[(channel + c) * taps + t]);
        UNROLLED_FOR (int p = 0; p < 4; p++) {
            const Vector value = in_register(patches[p][layer->taps[t]]);
            UNROLLED_FOR (int c = 0; c < channels; c++) found[c][p] += weights[c] * value;
        }
    }
    UNROLLED_FOR (int p = 0; p < 4; p++)
        UNROLLED_FOR (int c = 0; c < channels; c++)
            if (position + p < positions)
                sums[(channel + c) * positions + position + p] = found[c][p];
}

// Adds to the gradient by some taps of four positions' patches.
TILE void back_to_patches(int taps, Index tap, const Layer* layer, const float* matrix,
                          Index position, const Vector* by_sums, Vector* by_padded) {
    const Index positions = layer->positions, width = layer->inputs;
    const Vector* columns[4];
    Vector found[3][4] = {0};
    UNROLLED_FOR (int p = 0; p < 4; p++) columns[p] = by_sums + least(position + p, positions - 1);
    for (Index c = 0; c < layer->outputs; c++) {
        Vector weights[3];
        UNROLLED_FOR (int t = 0; t < taps; t++)
            weights[t] = _mm256_set1_ps(matrix[c * width + tap + t]);
        UNROLLED_FOR (int p = 0; p < 4; p++) {
            const Vector value = in_register(columns[p][c * positions]);
            UNROLLED_FOR (int t = 0; t < taps; t++) found[t][p] += weights[t] * value;
        }
    }
    UNROLLED_FOR (int p = 0; p < 4; p++)
        UNROLLED_FOR (int t = 0; t < taps; t++)
            if (position + p < positions)
                by_padded[layer->taps[tap + t] + layer->origins[position + p]] += found[t][p];
}

// Adds to the gradient by four taps of some channels' weights.
TILE void back_to_weights(int channels, Index channel, const Layer* layer, Index tap,
                          const Vector* padded, const Vector* by_sums, float* gradient) {
    const Index taps = layer->inputs, positions = layer->positions;
    const Vector* rows[4];
    Vector found[3][4] = {0};
    UNROLLED_FOR (int t = 0; t < 4; t++) rows[t] = padded + layer->taps[least(tap + t, taps - 1)];
    for (Index p = 0; p < positions; p++) {
        Vector errors[3];
        UNROLLED_FOR (int c = 0; c < channels; c++)
            errors[c] = by_sums[(channel + c) * positions + p];
        UNROLLED_FOR (int t = 0; t < 4; t++) {
            const Vector value = in_register(rows[t][layer->origins[p]]);
            UNROLLED_FOR (int c = 0; c < channels; c++) found[c][t] += errors[c] * value;
        }
    }
    UNROLLED_FOR (int c = 0; c < channels; c++)
        add_sums(gradient + (channel + c) * taps + tap, taps - tap, found[c]);
}

// For one vector of examples. `chosen` says which of its window each output is, or -1 for none.
static void convolution_forward(const Layer* layer, const float* weights, const Vector* inputs,
                                Vector* padded, Vector* sums, Vector* outputs, Vector* chosen) {
    const Index pooled = layer->gives / layer->outputs, window = layer->window;
    for (Index i = 0; i < layer->reads; i++) padded[layer->places[i]] = inputs[i];
    for (Index p = 0; p < layer->positions; p += 4)
        FOR_ROW_TILES(layer->outputs, products_with_patches, layer, weights + layer->weight, p,
                      padded, sums);
    for (Index c = 0; c < layer->outputs; c++, sums += layer->positions) {
        const Vector bias = _mm256_set1_ps(layer->bias < 0 ? 0 : weights[layer->bias + c]),
                     zero = {0};
        for (Index o = 0; o < pooled; o++) {
            const Index* members = layer->windows + o * window;
            Vector best = sums[members[0]], which = zero, number = zero;
            // As in torch, the first of equal values wins, and NaN beats all.
            for (Index w = 1; w < window; w++) {
                const Vector value = sums[members[w]];
                const Vector wins = _mm256_or_ps(_mm256_cmp_ps(value, best, _CMP_GT_OQ),
                                                 _mm256_cmp_ps(value, value, _CMP_UNORD_Q));
                best = _mm256_blendv_ps(best, value, wins);
                which = _mm256_blendv_ps(which, number += 1, wins);
            }
            best += bias;
            const Vector is_off = layer->relu ? _mm256_cmp_ps(best, zero, _CMP_LE_OQ) : zero;
            *outputs++ = _mm256_andnot_ps(is_off, best);
            *chosen++ = _mm256_blendv_ps(which, zero - 1, is_off);
        }
    }
}

// Adds to the gradient of the matrix, and of the bias after it. Fills in any `by_inputs`.
static void convolution_backward(const Layer* layer, const float* weights, const Vector* padded,
                                 const Vector* chosen, const Vector* by_outputs, Vector* scratch,
                                 Vector* by_inputs, float* gradient) {
    const Index channels = layer->outputs, pooled = layer->gives / channels, window = layer->window;
    Vector *by_sums = scratch, *by_padded = scratch + channels * layer->positions;
    for (Index c = 0; c < channels; c++) {
        Vector* own = memset(by_sums + c * layer->positions, 0, layer->positions * sizeof(Vector));
        Vector total[4] = {0};
        for (Index o = 0; o < pooled; o++, chosen++, by_outputs++) {
            const Vector which = *chosen, error = *by_outputs, zero = {0};
            Vector number = zero;
            for (Index w = 0; w < window; w++, number += 1)
                own[layer->windows[o * window + w]] +=
                    _mm256_and_ps(error, _mm256_cmp_ps(which, number, _CMP_EQ_OQ));
            total[0] += _mm256_and_ps(error, _mm256_cmp_ps(which, zero, _CMP_GE_OQ));
        }
        add_sums(gradient + channels * layer->inputs + c, 1, total);
    }
    for (Index t = 0; t < layer->inputs; t += 4)
        FOR_ROW_TILES(channels, back_to_weights, layer, t, padded, by_sums, gradient);
    if (!by_inputs) return;
    memset(by_padded, 0, layer->padded * sizeof(Vector));
    for (Index p = 0; p < layer->positions; p += 4)
        FOR_ROW_TILES(layer->inputs, back_to_patches, layer, weights + layer->weight, p, by_sums,
                      by_padded);
    for (Index i = 0; i < layer->reads; i++) by_inputs[i] = by_padded[layer->places[i]];
}
