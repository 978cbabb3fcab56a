/* Which layers each pipeline stage holds.
 *
 * Stages fall into pools: those that the first count is for, those that the last count is for, and
 * the rest. Each pool shares out its own layers. */
#include "topology/topology.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define RANKS "pipeline_model_parallel_size"
#define CHUNKS "virtual_pipeline_model_parallel_size"
#define LAYOUT "pipeline_model_parallel_layout"
#define FIRST "num_layers_in_first_pipeline_stage"
#define LAST "num_layers_in_last_pipeline_stage"
#define EMBEDDING "account_for_embedding_in_pipeline_split"
#define LOSS "account_for_loss_in_pipeline_split"

static mp_status check_range(const char *name, int64_t value, int least, int most, mp_error *err) {
    if (value >= least && value <= most) return MP_OK;
    return mp_fail(err, MP_INVALID, "%s=%" PRId64 " must be from 1 to %d.", name, value, most);
}

static mp_status check_one_way(const mp_dealing *d, mp_error *err) {
    const char *ways[3];
    int count = 0;
    if (d->layout) ways[count++] = LAYOUT;
    if (d->first || d->last) ways[count++] = d->first ? FIRST : LAST;
    if (d->count_embedding || d->count_loss) ways[count++] = d->count_embedding ? EMBEDDING : LOSS;
    if (count < 2) return MP_OK;
    return mp_fail(err, MP_INVALID, "%s and %s both say how to divide the layers. Leave one out.",
                   ways[0], ways[1]);
}

static mp_status chunks_of_layout(const mp_dealing *d, int64_t *chunks, mp_error *err) {
    int64_t stages = d->layout->stages;
    if (stages < 1 || stages % d->ranks)
        return mp_fail(err, MP_INVALID,
                       LAYOUT " has %" PRId64 " stages, which " RANKS "=%" PRId64
                              " ranks cannot share equally. Add or join stages; one may be empty.",
                       stages, d->ranks);
    if (*chunks && stages != d->ranks * *chunks)
        return mp_fail(err, MP_INVALID,
                       LAYOUT " has %" PRId64 " stages, but " RANKS "=%" PRId64 " with %s%" PRId64
                              " makes %" PRId64 ". Change one of them.",
                       stages, d->ranks, d->v ? "a V's chunks=" : CHUNKS "=", *chunks,
                       d->ranks * *chunks);
    *chunks = stages / d->ranks;
    return MP_OK;
}

static mp_status check_end(const char *name, int64_t layers, int64_t stages, mp_error *err) {
    if (!layers || layers >= stages) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "%s=%" PRId64 " counts the layers of a whole rank, whose %" PRId64
                   " chunks each need one. Use at least %" PRId64 ".",
                   name, layers, stages, stages);
}

static mp_status check_chunks(const mp_dealing *d, int64_t chunks, mp_error *err) {
    if (d->ranks == 1 && chunks > 1)
        return mp_fail(err, MP_INVALID,
                       "%s asks for %" PRId64 " chunks on each rank, which needs a " RANKS
                       " above 1.",
                       d->layout ? LAYOUT : (d->v ? "Placement in a V" : CHUNKS), chunks);
    if (d->ranks * chunks > MP_MOST_STAGES)
        return mp_fail(err, MP_INVALID,
                       RANKS "=%" PRId64 " with %" PRId64
                             " chunks on each rank is past the limit of %d stages.",
                       d->ranks, chunks, MP_MOST_STAGES);
    if (d->v) return MP_OK;
    mp_status status = check_end(FIRST, d->first, chunks, err);
    return status ? status : check_end(LAST, d->last, chunks, err);
}

mp_status mp_dealing_chunks(const mp_dealing *d, int64_t *chunks, mp_error *err) {
    mp_status status = check_range(RANKS, d->ranks, 1, MP_MOST_STAGES, err);
    if (!status) status = check_range(CHUNKS, d->chunks, 0, MP_MOST_STAGES, err);
    if (!status) status = check_range(FIRST, d->first, 0, MP_MOST_LAYERS, err);
    if (!status) status = check_range(LAST, d->last, 0, MP_MOST_LAYERS, err);
    if (!status) status = check_one_way(d, err);
    if (status) return status;
    if (d->v && d->chunks && d->chunks != 2)
        return mp_fail(err, MP_INVALID,
                       CHUNKS "=%" PRId64 " does not fit a V, which has two chunks on each rank. "
                              "Use 2, or leave it out.",
                       d->chunks);
    *chunks = d->v ? 2 : d->chunks;
    if (d->layout) status = chunks_of_layout(d, chunks, err);
    if (!*chunks) *chunks = 1;
    return status ? status : check_chunks(d, *chunks, err);
}

typedef enum { FIRST_POOL, LAST_POOL, REST_POOL, POOL_COUNT } pool;

typedef struct {
    int64_t rank, layers;
    pool pool;
    int stand_ins; /* Of the embedding and the loss, how many count as layers here. */
    double cost;   /* Of what it holds besides layers. */
} stage;

/* A rank's stages of one pool. */
typedef struct {
    double load;
    int64_t stages;
    int ends; /* 1 for holding the embedding, plus 2 for the head. */
} holder;

static void describe_stages(const mp_dealing *d, const mp_layer_stack *stack, stage *stages,
                            int64_t count) {
    for (int64_t s = 0; s < count; s++) {
        int64_t rank = d->v && s >= d->ranks ? count - 1 - s : s % d->ranks;
        bool first = d->first && (d->v ? s == 0 : rank == 0);
        bool last = d->last && (d->v ? s == count - 1 : rank == d->ranks - 1);
        stages[s] = (stage){.rank = rank, .pool = last ? LAST_POOL : REST_POOL};
        if (first) stages[s].pool = FIRST_POOL;
    }
    stages[0].stand_ins += d->count_embedding;
    stages[0].cost += fmax(stack->embedding_cost, d->count_embedding);
    stages[count - 1].stand_ins += d->count_loss;
    stages[count - 1].cost += fmax(stack->head_cost, d->count_loss);
}

static int ends_of(int64_t s, int64_t count) {
    return (s == 0) + 2 * (s == count - 1);
}

/* The stage that the next layer should go to: on the lightest rank, the lightest. Ties avoid the
 * head, then the embedding, then early stages, which keep the most microbatches in memory. */
static int64_t lightest(const stage *stages, int64_t count, const holder *ranks, pool which) {
    enum { KEYS = 4 };
    double least[KEYS] = {0};
    int64_t best = -1;
    for (int64_t s = count - 1; s >= 0; s--) {
        if (stages[s].pool != which) continue;
        const holder *rank = &ranks[stages[s].rank];
        double keys[KEYS] = {(rank->load + 1) / (double)rank->stages, rank->ends,
                             stages[s].cost + (double)stages[s].layers, ends_of(s, count)};
        int key = 0;
        while (key < KEYS - 1 && keys[key] == least[key])
            key++;
        if (best >= 0 && keys[key] >= least[key]) continue;
        best = s;
        for (key = 0; key < KEYS; key++)
            least[key] = keys[key];
    }
    return best;
}

/* Layers are alike, so giving each to the lightest rank in turn minimises the heaviest. A stage
 * starts with one layer, unless it already has that much work. */
static void spread(stage *stages, int64_t count, holder *ranks, pool which, int64_t layers) {
    for (int64_t s = 0; s < count; s++)
        ranks[stages[s].rank] = (holder){0};
    for (int64_t s = 0; s < count; s++) {
        if (stages[s].pool != which) continue;
        holder *rank = &ranks[stages[s].rank];
        stages[s].layers = stages[s].cost < 1;
        layers -= stages[s].layers;
        rank->load += stages[s].cost + (double)stages[s].layers;
        rank->stages++;
        rank->ends += ends_of(s, count);
    }
    for (; layers > 0; layers--) {
        stage *chosen = &stages[lightest(stages, count, ranks, which)];
        chosen->layers++;
        ranks[chosen->rank].load++;
    }
}

static mp_status refuse_ends(const mp_dealing *d, int64_t layers, int64_t others, mp_error *err) {
    char first[64] = "", last[64] = "", rule[96] = "no other stage is there for the rest";
    if (d->first) (void)snprintf(first, sizeof first, FIRST "=%" PRId64, d->first);
    if (d->last) (void)snprintf(last, sizeof last, LAST "=%" PRId64, d->last);
    if (others)
        (void)snprintf(rule, sizeof rule, "%" PRId64 " more must be left for the other stages",
                       others);
    else if (d->ranks == 1)
        (void)snprintf(rule, sizeof rule, "one rank holds them all");
    else if (d->first + d->last > layers)
        (void)snprintf(rule, sizeof rule, "that is too few");
    return mp_fail(err, MP_INVALID,
                   "%s%s%s cannot be met: the model has %" PRId64 " layers, and %s.", first,
                   d->first && d->last ? " and " : "", last, layers, rule);
}

static mp_status refuse_depth(const mp_dealing *d, int64_t layers, int64_t stages, mp_error *err) {
    if (stages == d->ranks)
        return mp_fail(err, MP_INVALID,
                       RANKS "=%" PRId64 " is more than the model's %" PRId64
                             " layers, and each stage needs at least one. Use fewer, or a " LAYOUT
                             " with empty stages.",
                       d->ranks, layers);
    return mp_fail(err, MP_INVALID,
                   RANKS "=%" PRId64 " with %" PRId64 " chunks on each rank makes %" PRId64
                         " stages, more than the model's %" PRId64
                         " layers. Use fewer, or a " LAYOUT " with empty stages.",
                   d->ranks, stages / d->ranks, stages, layers);
}

static mp_status fill_pools(const mp_dealing *d, int64_t total, stage *stages, int64_t count,
                            holder *ranks, mp_error *err) {
    int64_t layers[POOL_COUNT] = {d->first, d->last, total - d->first - d->last};
    int64_t members[POOL_COUNT] = {0}, stand_ins = d->count_embedding + d->count_loss;
    for (int64_t s = 0; s < count; s++)
        members[stages[s].pool]++;
    int64_t others = members[REST_POOL], rest = layers[REST_POOL] + stand_ins;
    if (rest < others || (rest && !others))
        return d->first || d->last ? refuse_ends(d, total, others, err)
                                   : refuse_depth(d, total, count, err);
    for (pool which = 0; which < POOL_COUNT; which++) {
        if (!members[which]) continue;
        int64_t places = layers[which] + stand_ins;
        if (places % members[which]) {
            spread(stages, count, ranks, which, layers[which]);
            continue;
        }
        for (int64_t s = 0; s < count; s++)
            if (stages[s].pool == which)
                stages[s].layers = places / members[which] - stages[s].stand_ins;
    }
    return MP_OK;
}

static mp_status follow_layout(const mp_stage_layout *layout, int64_t layers, int64_t *bounds,
                               mp_error *err) {
    for (int64_t s = 0; s < layout->stages; s++) {
        if (layout->layers[s] < 0 || layout->layers[s] > MP_LONGEST_LAYOUT)
            return mp_fail(err, MP_INVALID, LAYOUT " cannot give a stage %" PRId64 " layers.",
                           layout->layers[s]);
        bounds[s + 1] = bounds[s] + layout->layers[s];
    }
    if (bounds[layout->stages] == layers) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   LAYOUT " has %" PRId64 " decoder layers, but the model has %" PRId64
                          ". Write one for each.",
                   bounds[layout->stages], layers);
}

static mp_status check_cost(const char *name, double cost, mp_error *err) {
    if (cost >= 0 && isfinite(cost)) return MP_OK;
    return mp_fail(err, MP_INVALID, "%s=%g must be a finite number of layers, 0 or more.", name,
                   cost);
}

mp_status mp_deal_layers(const mp_dealing *d, const mp_layer_stack *stack, int64_t *bounds,
                         mp_error *err) {
    int64_t chunks = 0;
    mp_status status = mp_dealing_chunks(d, &chunks, err);
    if (!status) status = check_range("num_layers", stack->layers, 1, MP_MOST_LAYERS, err);
    if (!status) status = check_cost("embedding_cost", stack->embedding_cost, err);
    if (!status) status = check_cost("head_cost", stack->head_cost, err);
    if (status) return status;
    bounds[0] = 0;
    if (d->layout) return follow_layout(d->layout, stack->layers, bounds, err);
    if (d->ranks == 1) {
        bounds[1] = stack->layers;
        bool met = (!d->first || d->first == bounds[1]) && (!d->last || d->last == bounds[1]);
        return met ? MP_OK : refuse_ends(d, stack->layers, 0, err);
    }
    int64_t count = d->ranks * chunks;
    stage *stages = calloc((size_t)count, sizeof *stages);
    holder *ranks = calloc((size_t)d->ranks, sizeof *ranks);
    if (!stages || !ranks) status = mp_fail(err, MP_NO_MEMORY, "No memory to deal layers.");
    if (!status) describe_stages(d, stack, stages, count);
    if (!status) status = fill_pools(d, stack->layers, stages, count, ranks, err);
    for (int64_t s = 0; !status && s < count; s++)
        bounds[s + 1] = bounds[s] + stages[s].layers;
    free(stages);
    free(ranks);
    return status;
}
