/* The verifier's second half, which checks the lists that will really run.
 *
 * Each list is first read alone, for actions that are wrong, repeated, early or missing. Then all
 * run together under the strictest transport: a transfer blocks its rank until its other half is
 * the peer's next action. That also proves that the two ends of a link agree on the order of their
 * transfers, which NCCL matches by order alone. A transport that blocks less cannot do worse. */
#include "schedule/internal.h"

/* What has happened to a task, as bits. */
enum { RECEIVED = 1, RAN = 2, SENT = 4 };

static const struct {
    int phase, event;
} KINDS[MP_ACTION_KINDS] = {
    [MP_FORWARD] = {F, RAN},
    [MP_BACKWARD] = {B, RAN},
    [MP_WEIGHT] = {W, RAN},
    [MP_SEND_FORWARD] = {F, SENT},
    [MP_SEND_BACKWARD] = {B, SENT},
    [MP_RECV_FORWARD] = {F, RECEIVED},
    [MP_RECV_BACKWARD] = {B, RECEIVED},
};

static task task_at(const mp_pipeline *p, int64_t rank, const mp_action *action) {
    return (task){KINDS[action->kind].phase, stage_of(p, rank, action->chunk), action->microbatch};
}

static void describe(const mp_pipeline *p, task t, int event, mp_error *err) {
    const char *verb = event == RAN ? "" : event == SENT ? "the send of " : "the receive for ";
    mp_append(err, "%s" PASS_FORMAT, verb, PASS_VALUES(p, t));
}

static mp_status refuse(const mp_pipeline *p, task t, int event, const char *fault, mp_error *err) {
    mp_describe(err, "On rank %" PRId64 ", ", rank_of(p, t.stage));
    describe(p, t, event, err);
    mp_append(err, " %s.", fault);
    return MP_INVALID;
}

/* The rank that an event of the task must name as its peer. */
static int64_t peer_of(const mp_pipeline *p, task t, int event) {
    task other = event == SENT ? consumer_of(p, t) : input_of(p, t);
    bool transfers = event != RAN && is_remote(p, rank_of(p, t.stage), other);
    return transfers ? rank_of(p, other.stage) : MP_NO_PEER;
}

static bool is_early(const mp_pipeline *p, task t, int event, const uint8_t *events) {
    if (event == SENT) return !(events[index_of(p, t)] & RAN);
    /* A gradient has the shape of its activation, so nobody can make room for it before that. */
    if (t.phase == B && !(events[index_of(p, (task){F, t.stage, t.microbatch})] & RAN)) return true;
    task input = input_of(p, t);
    if (event == RECEIVED || input.stage == NONE) return false;
    if (peer_of(p, t, RECEIVED) != MP_NO_PEER) return !(events[index_of(p, t)] & RECEIVED);
    return !(events[index_of(p, input)] & RAN);
}

static bool is_in_range(const mp_pipeline *p, const mp_action *a) {
    return a->kind >= 0 && a->kind < MP_ACTION_KINDS && KINDS[a->kind].phase < (int)p->phases &&
           a->chunk >= 0 && a->chunk < p->chunks && a->microbatch >= 0 &&
           a->microbatch < p->microbatches;
}

static mp_status check_list(const mp_pipeline *p, int64_t rank, const mp_action *list,
                            int64_t count, uint8_t *events, mp_error *err) {
    for (int64_t i = 0; i < count; i++) {
        if (!is_in_range(p, &list[i]))
            return mp_fail(err, MP_INVALID,
                           "Entry %" PRId64 " of rank %" PRId64 " is no action of this pipeline.",
                           i, rank);
        task t = task_at(p, rank, &list[i]);
        int event = KINDS[list[i].kind].event;
        int64_t peer = peer_of(p, t, event);
        if (event != RAN && peer == MP_NO_PEER) return refuse(p, t, event, "has no other end", err);
        if (list[i].peer != peer) return refuse(p, t, event, "has the wrong peer", err);
        if (events[index_of(p, t)] & event) return refuse(p, t, event, "comes twice", err);
        if (is_early(p, t, event, events))
            return refuse(p, t, event, "comes before what it needs", err);
        events[index_of(p, t)] |= (uint8_t)event;
    }
    return MP_OK;
}

/* A pass that ran has had its receive, so that needs no second look. */
static mp_status check_complete(const mp_pipeline *p, const uint8_t *events, mp_error *err) {
    for (int phase = F; phase < (int)p->phases; phase++)
        for (int64_t stage = 0; stage < stage_count(p); stage++)
            for (task t = {phase, stage, 0}; t.microbatch < p->microbatches; t.microbatch++) {
                if (!(events[index_of(p, t)] & RAN)) return refuse(p, t, RAN, "is missing", err);
                if (!(events[index_of(p, t)] & SENT) && peer_of(p, t, SENT) != MP_NO_PEER)
                    return refuse(p, t, SENT, "is missing", err);
            }
    return MP_OK;
}

typedef struct {
    const mp_pipeline *pipeline;
    const mp_action *actions;
    const int64_t *starts;
    int64_t *next; /* Each rank's place in `actions`. */
    worklist ready;
} rendezvous;

static bool has_finished(const rendezvous *r, int64_t rank) {
    return r->next[rank] == r->starts[rank + 1];
}

/* Whether the next action of `rank`, a transfer, has its other half next on the peer. */
static bool can_meet(const rendezvous *r, int64_t rank) {
    const mp_pipeline *p = r->pipeline;
    const mp_action *own = &r->actions[r->next[rank]];
    if (has_finished(r, own->peer)) return false;
    const mp_action *other = &r->actions[r->next[own->peer]];
    if ((KINDS[own->kind].event | KINDS[other->kind].event) != (SENT | RECEIVED)) return false;
    task here = task_at(p, rank, own);
    task there = KINDS[own->kind].event == SENT ? consumer_of(p, here) : input_of(p, here);
    return index_of(p, there) == index_of(p, task_at(p, own->peer, other));
}

static void run_all(rendezvous *r) {
    while (r->ready.count)
        for (int64_t rank = worklist_take(&r->ready); !has_finished(r, rank); r->next[rank]++) {
            int64_t peer = r->actions[r->next[rank]].peer;
            if (peer == MP_NO_PEER) continue;
            if (!can_meet(r, rank)) break;
            r->next[peer]++;
            worklist_add(&r->ready, peer);
        }
}

/* The lists are complete, so the peer of a stuck rank is stuck as well. */
static mp_status name_cycle(const rendezvous *r, int64_t first, mp_error *err) {
    const mp_pipeline *p = r->pipeline;
    for (int64_t i = 0; i < p->ranks; i++) /* That many steps lead into the cycle. */
        first = r->actions[r->next[first]].peer;
    mp_describe(err, "The transfers wait for each other in a cycle: rank %" PRId64, first);
    int64_t rank = first;
    do {
        const mp_action *action = &r->actions[r->next[rank]];
        mp_append(err, "%s waits at ", rank == first ? "" : ", which");
        describe(p, task_at(p, rank, action), KINDS[action->kind].event, err);
        rank = action->peer;
        mp_append(err, " for rank %" PRId64, rank);
    } while (rank != first);
    mp_append(err, ".");
    return MP_INVALID;
}

static mp_status check_progress(const mp_pipeline *p, const mp_action *actions,
                                const int64_t *starts, mp_error *err) {
    rendezvous r = {p, actions, starts, mp_new_array(p->ranks, sizeof *r.next), {0}};
    mp_status status = mp_worklist_init(&r.ready, p->ranks) && r.next ? MP_OK : no_memory(err);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++)
        r.next[rank] = starts[rank];
    if (!status) run_all(&r);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++)
        if (!has_finished(&r, rank)) status = name_cycle(&r, rank, err);
    mp_worklist_free(&r.ready);
    free(r.next);
    return status;
}

mp_status mp_actions_verify(const mp_pipeline *p, const mp_action *actions, const int64_t *starts,
                            mp_error *err) {
    uint8_t *events = mp_new_array(mp_pipeline_passes(p), sizeof *events); /* By index_of. */
    mp_status status = events ? MP_OK : no_memory(err);
    for (int64_t rank = 0; !status && rank < p->ranks; rank++) {
        int64_t count = starts[rank + 1] - starts[rank];
        status = check_list(p, rank, actions + starts[rank], count, events, err);
    }
    if (!status) status = check_complete(p, events, err);
    free(events);
    return status ? status : check_progress(p, actions, starts, err);
}
