// Steps of one client's network: any convolutions, then linear layers, and a loss.

#include "convolution.h"
#include "linear.h"

// As in CompiledLoss.
enum { CROSS_ENTROPY, SQUARED_ERROR };

// What a layer's forward pass leaves for the backward one. A convolution's are by vector of
// examples.
typedef struct {
    void *outputs, *by_outputs;
    Vector *padded, *chosen;
} Record;

typedef struct {
    const Layer* layers;
    Index count, convolutions;
    Record* records;
    // The last convolution's outputs and their gradient, with a row for each example.
    float *features, *by_features;
    Vector* scratch;
    float* gradient;
    Term* terms;
} Network;

static Index vectors(Index examples) { return (examples + LANES - 1) / LANES; }

static Index most(Index a, Index b) { return a > b ? a : b; }

// The next bytes of one allocation. With no base, this only counts.
static void* take(char* base, Index* used, Index bytes) {
    const Index at = *used;
    *used += (bytes + 63) / 64 * 64;
    return base ? base + at : NULL;
}

static Index lay_out(Network* net, Index examples, char* base) {
    const Index room = vectors(examples) * sizeof(Vector);
    Index used = 0, scratch = 0, gradient = 0, terms = examples;
    net->records = take(base, &used, net->count * sizeof(Record));
    for (Index l = 0; l < net->count; l++) {
        const Layer* layer = net->layers + l;
        const bool convolves = l < net->convolutions;
        Record record;
        record.outputs = take(base, &used, layer->gives * room);
        record.by_outputs = take(base, &used, layer->gives * room);
        record.padded = take(base, &used, layer->padded * room);
        record.chosen = take(base, &used, convolves * layer->gives * room);
        if (base) net->records[l] = record;
        scratch = most(scratch, layer->outputs * layer->positions + layer->padded);
        gradient =
            most(gradient, layer->inputs * (convolves ? layer->outputs : 1) + layer->outputs);
        terms = most(terms, layer->outputs);
    }
    const Index features = net->convolutions ? net->layers[net->convolutions].reads * room : 0;
    net->features = take(base, &used, features);
    net->by_features = take(base, &used, features);
    net->scratch = take(base, &used, scratch * sizeof(Vector));
    net->gradient = take(base, &used, gradient * sizeof(float));
    net->terms = take(base, &used, terms * sizeof(Term));
    return used;
}

// Lanes past the last example are zero, and so add nothing to any gradient.
static void to_lanes(Vector* lanes, const float* rows, Index examples, Index width) {
    if (examples < LANES) memset(lanes, 0, width * sizeof(Vector));
    for (Index e = 0; e < least(examples, LANES); e++)
        for (Index i = 0; i < width; i++) lanes[i][e] = rows[e * width + i];
}

static void convolutions_forward(const Network* net, const float* weights, Index examples,
                                 const float* inputs) {
    for (Index v = 0, first = 0; first < examples; v++, first += LANES) {
        const Layer* layer = net->layers;
        Vector* values = net->scratch;
        to_lanes(values, inputs + first * layer->reads, examples - first, layer->reads);
        for (const Record* own = net->records; layer->positions; layer++, own++) {
            Vector* outputs = (Vector*)own->outputs + v * layer->gives;
            convolution_forward(layer, weights, values, own->padded + v * layer->padded,
                                net->scratch, outputs, own->chosen + v * layer->gives);
            values = outputs;
        }
        for (Index e = 0; e < least(examples - first, LANES); e++)
            for (Index i = 0; i < layer->reads; i++)
                net->features[(first + e) * layer->reads + i] = values[i][e];
    }
}

static void convolutions_backward(const Network* net, const Step* step, Index examples) {
    for (Index l = net->convolutions - 1; l >= 0; l--) {
        const Layer* layer = net->layers + l;
        const Record* own = net->records + l;
        const Index size = layer->outputs * layer->inputs;
        memset(net->gradient, 0, (size + layer->outputs) * sizeof(float));
        for (Index v = 0, first = 0; first < examples; v++, first += LANES) {
            Vector* by_outputs = (Vector*)own->by_outputs + v * layer->gives;
            if (l == net->convolutions - 1)
                to_lanes(by_outputs, net->by_features + first * layer->gives, examples - first,
                         layer->gives);
            convolution_backward(layer, step->of->weights, own->padded + v * layer->padded,
                                 own->chosen + v * layer->gives, by_outputs, net->scratch,
                                 l ? (Vector*)own[-1].by_outputs + v * layer->reads : NULL,
                                 net->gradient);
        }
        update(step, layer->weight, net->gradient, size);
        if (layer->bias >= 0) update(step, layer->bias, net->gradient + size, layer->outputs);
    }
}

// One example's loss, with its gradient by the outputs, both times `share`.
static float cross_entropy(const float* logits, Index width, Index label, float share, float* by) {
    float top = logits[0], sum = 0;
    for (Index c = 1; c < width; c++) top = logits[c] > top ? logits[c] : top;
    for (Index c = 0; c < width; c++) sum += by[c] = expf(logits[c] - top);
    for (Index c = 0; c < width; c++) by[c] = (by[c] / sum - (c == label)) * share;
    return (logf(sum) - (logits[label] - top)) * share;
}

static float mean_loss(const Steps* steps, Index first, Index examples, Index width,
                       const float* outputs, float* by_outputs) {
    float total = 0;
    for (Index e = 0; e < examples; e++, outputs += width, by_outputs += width) {
        if (steps->loss == SQUARED_ERROR) {
            const float error = *outputs - ((const float*)steps->labels)[first + e];
            *by_outputs = 2 * error / examples, total += error * error / examples;
        } else {
            const Index label = ((const Index*)steps->labels)[first + e];
            if (label < 0 || label >= width) return NAN;
            const float weight = steps->class_weights ? steps->class_weights[label] : 1;
            total += cross_entropy(outputs, width, label, weight / examples, by_outputs);
        }
    }
    return total;
}

static float take_step(const Network* net, const Step* step, const Steps* steps, Index first,
                       Index examples) {
    const Index head = net->convolutions, last = net->count - 1;
    const Record* records = net->records;
    const float *inputs = steps->inputs + first * net->layers->reads, *weights = step->of->weights;
    if (head) convolutions_forward(net, weights, examples, inputs), inputs = net->features;
    for (Index l = head; l <= last; l++)
        linear_forward(net->layers + l, weights, examples,
                       l > head ? records[l - 1].outputs : inputs, records[l].outputs);
    const float loss = mean_loss(steps, first, examples, net->layers[last].outputs,
                                 records[last].outputs, records[last].by_outputs);
    for (Index l = last; l >= head; l--)
        linear_backward(net->layers + l, step, examples, l > head ? records[l - 1].outputs : inputs,
                        records[l].outputs, records[l].by_outputs,
                        l > head ? records[l - 1].by_outputs
                        : head   ? net->by_features
                                 : NULL,
                        net->gradient, net->terms);
    convolutions_backward(net, step, examples);
    return loss;
}

// False if there is not enough memory. It keeps nothing between calls, so any thread may call it.
bool train(const Layer* layers, Index count, Optimizer* optimizer, const Steps* steps) {
    Network net = {layers, count};
    while (layers[net.convolutions].positions) net.convolutions++;
    Index examples = 0;
    for (Index s = 0; s < steps->count; s++) examples = most(examples, steps->sizes[s]);
    const Index bytes = lay_out(&net, examples, NULL);
    char* memory = aligned_alloc(64, bytes);
    if (!memory) return false;
    lay_out(&net, examples, memset(memory, 0, bytes));
    for (Index s = 0, first = 0; s < steps->count; first += steps->sizes[s++]) {
        const Step step = next_step(optimizer, steps->rates[s]);
        steps->losses[s] = take_step(&net, &step, steps, first, steps->sizes[s]);
    }
    free(memory);
    return true;
}
