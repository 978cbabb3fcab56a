/* The named schedules. Each generator writes one rank's order.
 *
 * Leaving microbatches out of a valid schedule leaves it valid. So where a pattern needs more
 * microbatches than there are, it is written for that many and the writer drops the rest. */
#include <string.h>

#include "schedule/internal.h"

typedef struct {
    const mp_pipeline *pipeline;
    int64_t rank, group_size;
    mp_pass *next;
    int64_t turns[3][2]; /* In a V: the passes so far, by phase and chunk. */
} writer;

static void put(writer *w, int phase, int64_t chunk, int64_t microbatch) {
    if (microbatch < w->pipeline->microbatches)
        *w->next++ = (mp_pass){kind_of(phase), chunk, microbatch};
}

/* Looped placement. Forward passes take a group of microbatches through each chunk in turn, then
 * the next group; the other phases do the same from the last chunk. This is pass `i` of a phase. */
static void put_in_group(writer *w, int phase, int64_t i, int64_t group_size, int64_t count) {
    int64_t chunks = w->pipeline->chunks;
    int64_t first = i / (group_size * chunks) * group_size, size = least(group_size, count - first);
    int64_t within = i - first * chunks, turn = within / size;
    put(w, phase, phase == F ? turn : chunks - 1 - turn, first + within % size);
}

/* Fill the stages ahead, alternate forward and backward, then drain. Each rank starts `slope`
 * forward passes more than the next, and a weight pass trails its backward pass by `rank` turns. */
static void alternate(writer *w, int64_t slope) {
    const mp_pipeline *p = w->pipeline;
    int64_t group_size = least(w->group_size, most(p->microbatches, p->ranks));
    if (p->chunks == 1) group_size = p->ranks;
    /* A microbatch must get round the loop before its next chunk's turn. That bounds how far a rank
     * may run ahead of the last, and how short the last group may be. */
    int64_t lap = least(group_size, p->ranks), rest = p->microbatches % group_size;
    int64_t count = p->microbatches + (rest && p->chunks > 1 ? most(lap - rest, 0) : 0);
    int64_t warmup = slope * least(p->ranks - 1 - w->rank, lap - 1) + (p->chunks - 1) * group_size;
    int64_t total = count * p->chunks;
    warmup = least(warmup, total);
    int64_t delay = least(w->rank, total);

    for (int64_t i = -warmup; i < total + delay; i++) {
        if (i + warmup < total) put_in_group(w, F, i + warmup, group_size, count);
        if (i >= 0 && i < total) put_in_group(w, B, i, group_size, count);
        if (i >= delay && p->phases == MP_SPLIT_BACKWARD)
            put_in_group(w, W, i - delay, group_size, count);
    }
}

/* PipeDream-Flush (Narayanan et al. 2021, arXiv:2006.09503), and with weight passes ZB-H1 (Qi et
 * al. 2023, arXiv:2401.10241). */
static void one_forward_one_backward(writer *w) {
    alternate(w, 1);
}

/* Narayanan et al. 2021, arXiv:2104.04473. */
static void interleaved(writer *w) {
    alternate(w, w->pipeline->chunks > 1 ? 2 : 1);
}

/* All passes of one phase, with as few results waiting between chunks as keep the ranks busy. */
static void sweep(writer *w, int phase) {
    const mp_pipeline *p = w->pipeline;
    if (p->placement == MP_LOOP) {
        /* Evaluation keeps nothing but what waits, so its groups are short. */
        int64_t group_size = p->phases == MP_EVALUATE ? p->ranks : p->microbatches;
        for (int64_t i = 0; i < p->chunks * p->microbatches; i++)
            put_in_group(w, phase, i, group_size, p->microbatches);
        return;
    }
    int64_t out = phase == F ? 0 : 1, lead = least(p->ranks - 1 - w->rank, p->microbatches);
    for (int64_t i = 0; i < p->microbatches + lead; i++) {
        put(w, phase, out, i);
        if (i >= lead) put(w, phase, 1 - out, i - lead);
    }
}

static void forward_only(writer *w) {
    sweep(w, F);
}

/* Huang et al. 2018, arXiv:1811.06965. */
static void gpipe(writer *w) {
    sweep(w, F);
    sweep(w, B);
}

/* V placement. Writes a pattern such as "F1 B1 W1" `times` times, each pass on the first microbatch
 * that has not had it. */
static void repeat(writer *w, int64_t times, const char *pattern) {
    size_t length = strlen(pattern);
    for (int64_t i = 0; i < times; i++)
        for (size_t at = 0; at < length; at += 3) {
            int phase = pattern[at] == 'F' ? F : pattern[at] == 'B' ? B : W;
            int chunk = pattern[at + 1] - '0';
            put(w, phase, chunk, w->turns[phase][chunk]++);
        }
}

/* Qi et al. 2024, arXiv:2401.10241, section 6. */
static void zero_bubble_v(writer *w) {
    int64_t before = w->rank, after = w->pipeline->ranks - 1 - w->rank;
    int64_t count = most(w->pipeline->microbatches, 2 * w->pipeline->ranks - 1);
    repeat(w, 2 * after + 1, "F0");
    repeat(w, before, "F1 F0");
    repeat(w, after + 1, "F1 B1 W1");
    repeat(w, count - w->turns[F][0], "F0 B0 W0 F1 B1 W1");
    repeat(w, after, "B0 W0 F1 B1 W1");
    repeat(w, before, "B0 B1");
    repeat(w, after + 1, "B0 W0");
    repeat(w, before, "W1");
    repeat(w, before, "W0");
}

/* DeepSeek-AI 2024, arXiv:2412.19437, cut in half at its mirror line. The forward and backward
 * passes that it overlaps are neighbours in the order. */
static void dual_pipe_v(writer *w) {
    int64_t before = w->rank, after = w->pipeline->ranks - 1 - w->rank;
    int64_t count = most(w->pipeline->microbatches, 2 * w->pipeline->ranks);
    repeat(w, 2 * after, "F0");
    repeat(w, before + 1, "F0 F1");
    repeat(w, after, "B1 W1 F1");
    repeat(w, count - w->turns[F][0], "F0 B1 W1 F1 B0 W0");
    repeat(w, after, "B1 W1 F1 B0 W0");
    /* The chunks now alternate, and from half way their weight passes queue up. */
    for (int64_t i = 0; i <= before; i++)
        repeat(w, 1, i % 2 ? "B0 W0" : "B1 W1");
    for (int64_t i = before + 1; i < 2 * (before + 1); i++)
        repeat(w, 1, i % 2 ? "B0" : "B1");
    for (int64_t i = 0; i <= before + after; i++) {
        repeat(w, 1, i > before || (before + 1 + i) % 2 ? "W0" : "W1");
        repeat(w, i < after, "B0");
    }
}

static const struct {
    mp_generator facts;
    void (*write)(writer *w);
} GENERATORS[] = {
    {{"gpipe", MP_WHOLE_BACKWARD, .any_placement = true}, gpipe},
    {{"1f1b", MP_WHOLE_BACKWARD, .chunks = 1}, one_forward_one_backward},
    {{"interleaved", MP_WHOLE_BACKWARD, .grouped = true}, interleaved},
    {{"zero-bubble", MP_SPLIT_BACKWARD, .grouped = true}, one_forward_one_backward},
    {{"zbv", MP_SPLIT_BACKWARD, .chunks = 2, .placement = MP_V}, zero_bubble_v},
    {{"dualpipev", MP_SPLIT_BACKWARD, .chunks = 2, .placement = MP_V}, dual_pipe_v},
    {{"forward-only", MP_EVALUATE, .any_placement = true}, forward_only},
};

enum { GENERATOR_COUNT = sizeof GENERATORS / sizeof *GENERATORS };

const mp_generator *mp_generator_at(int index) {
    return index >= 0 && index < GENERATOR_COUNT ? &GENERATORS[index].facts : NULL;
}

static bool suits(const mp_generator *g, const mp_pipeline *p) {
    return p->phases == g->phases && (!g->chunks || p->chunks == g->chunks) &&
           (g->any_placement || p->placement == g->placement);
}

mp_status mp_orders_generate(const char *name, const mp_pipeline *p, int64_t group_size,
                             mp_pass *orders, mp_error *err) {
    int index = 0;
    while (index < GENERATOR_COUNT && strcmp(name, GENERATORS[index].facts.name) != 0)
        index++;
    if (index == GENERATOR_COUNT || !suits(&GENERATORS[index].facts, p))
        return mp_fail(err, MP_INVALID, "There is no schedule '%.80s' for this pipeline.", name);
    mp_status status = mp_check_range("group_size", group_size, 1, MP_MAX_PASSES, err);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++) {
        writer w = {p, rank, group_size, orders + rank * order_length(p), {{0}}};
        GENERATORS[index].write(&w);
    }
    return status;
}
