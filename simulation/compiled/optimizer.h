// The steps of torch's SGD, Adam and AdamW, for any stretch of the weights.

#pragma once

#include "kernels.h"

typedef struct {
    const Optimizer* of;
    // Adam's corrections for its start from zero, as factors of the step and of the root.
    float step_size, root_scale;
    // Whether a step only adds a multiple of the gradient, which then need not be formed.
    bool is_plain;
} Step;

static Step next_step(Optimizer* o, double rate) {
    o->rate = rate, o->steps++;
    Step step = {o, rate, 1, !(o->first || o->anchor || o->offset || o->decay)};
    if (o->second) {
        step.step_size = rate / (1 - pow(o->beta1, o->steps));
        step.root_scale = 1 / sqrt(1 - pow(o->beta2, o->steps));
    }
    return step;
}

static void add_multiple(float* restrict to, float factor, const float* restrict of, Index count) {
    for (Index i = 0; i < count; i++) to[i] += factor * of[i];
}

// Steps the weights from `at` on. The gradient is used up.
static void update(const Step* step, Index at, float* restrict gradient, Index count) {
    const Optimizer* o = step->of;
    float* restrict weights = o->weights + at;
    const float size = step->step_size, pull = o->pull, beta1 = o->beta1, beta2 = o->beta2;
    if (o->offset && at < o->shared) add_multiple(gradient, 1, o->offset + at, count);
    if (o->anchor && at < o->shared)
        for (Index i = 0; i < count; i++) gradient[i] += pull * (weights[i] - o->anchor[at + i]);
    if (o->decay && o->decouples_decay) {
        const float kept = 1 - o->rate * o->decay;
        for (Index i = 0; i < count; i++) weights[i] *= kept;
    } else if (o->decay) {
        add_multiple(gradient, o->decay, weights, count);
    }
    if (o->second) {
        float* restrict means = o->first + at, * restrict squares = o->second + at;
        const float new1 = 1 - o->beta1, new2 = 1 - o->beta2;
        const float scale = step->root_scale, epsilon = o->epsilon;
        for (Index i = 0; i < count; i++) {
            means[i] += new1 * (gradient[i] - means[i]);
            squares[i] = beta2 * squares[i] + new2 * gradient[i] * gradient[i];
            weights[i] -= size * means[i] / (sqrtf(squares[i]) * scale + epsilon);
        }
    } else if (o->first) {
        float* restrict velocity = o->first + at;
        const bool nesterov = o->nesterov;
        for (Index i = 0; i < count; i++) {
            velocity[i] = beta1 * velocity[i] + gradient[i];
            weights[i] -= size * (nesterov ? gradient[i] + beta1 * velocity[i] : velocity[i]);
        }
    } else {
        add_multiple(weights, -size, gradient, count);
    }
}
