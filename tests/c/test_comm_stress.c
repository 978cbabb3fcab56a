/* Every operation at random sizes, from two threads of each rank, and groups that break under load.
 * Made for ThreadSanitizer. Usage: test_comm_stress [rounds [seed]]
 *
 * The sanitizer follows addresses within one process. So ranks are threads, and mmap is wrapped to
 * give them all one mapping of their segment: with one each, no race between ranks would show. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "check.h"
#include "comm/comm.h"

enum { MAX_SIZE = 6, IN_FLIGHT = 3 };
static const mp_patience PATIENT = {.timeout_s = 120};

/* ---- One mapping for the group, of which there is one at a time ---- */

static void *mapping;
static _Atomic int mapped; /* Times. Only the main thread maps. */

void *__real_mmap(void *at, size_t nbytes, int access, int flags, int descriptor, off_t offset);
int __real_munmap(void *at, size_t nbytes);

void *__wrap_mmap(void *at, size_t nbytes, int access, int flags, int descriptor, off_t offset) {
    if (mapped++ == 0) mapping = __real_mmap(at, nbytes, access, flags, descriptor, offset);
    return mapping;
}

int __wrap_munmap(void *at, size_t nbytes) {
    return --mapped ? 0 : __real_munmap(at, nbytes);
}

/* ---- An operation, and what it must give ---- */

typedef struct {
    mp_comm *comm;
    int rank, size, rounds;
    uint64_t seed;
    bool may_break;
    _Atomic int *progress; /* Counts rounds. Relaxed, so that it orders nothing. */
} member;

typedef struct {
    mp_kind kind;
    int peer;
    size_t count; /* Elements that one rank gives another. */
    uint32_t salt;
    mp_buffer input, output;
    mp_request *request;
} call;

static uint32_t draw(uint64_t *state, uint32_t limit) {
    *state = *state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(*state >> 33U) % limit;
}

/* From nothing to several slots' worth, or more than the channel of the largest group holds. */
static size_t draw_count(uint64_t *state, uint32_t most_bits) {
    return draw(state, 1U << draw(state, most_bits + 1));
}

static uint32_t value(const call *c, int rank, size_t index) {
    return (uint32_t)index * 2654435761U + (uint32_t)rank * 40503U + c->salt;
}

static uint32_t sum(const call *c, int size, size_t index) {
    uint32_t total = 0;
    for (int rank = 0; rank < size; rank++)
        total += value(c, rank, index);
    return total;
}

static uint32_t expected(const member *me, const call *c, size_t index) {
    size_t own = (size_t)me->rank * c->count;
    switch (c->kind) {
    case MP_ALL_REDUCE:
    case MP_REDUCE:
        return sum(c, me->size, index);
    case MP_REDUCE_SCATTER:
        return sum(c, me->size, own + index);
    case MP_ALL_GATHER:
    case MP_GATHER:
        return value(c, (int)(index / c->count), index % c->count);
    case MP_SCATTER:
        return value(c, c->peer, own + index);
    case MP_ALL_TO_ALL:
        return value(c, (int)(index / c->count), own + index % c->count);
    default:
        return value(c, c->peer, index);
    }
}

static mp_buffer room(size_t count) {
    mp_buffer made = {malloc(count ? count * sizeof(uint32_t) : 1), count * sizeof(uint32_t)};
    CHECK(made.data);
    return made;
}

/* Gives the call its buffers. The operation borrows them. */
static mp_operation prepare(const member *me, call *c) {
    size_t all = (size_t)me->size, root = me->rank == c->peer;
    const size_t parts[][2] = {
        [MP_BARRIER] = {0, 0},
        [MP_BROADCAST] = {root, 1},
        [MP_ALL_REDUCE] = {1, 1},
        [MP_REDUCE] = {1, root},
        [MP_REDUCE_SCATTER] = {all, 1},
        [MP_ALL_GATHER] = {1, all},
        [MP_GATHER] = {1, root * all},
        [MP_SCATTER] = {root * all, 1},
        [MP_ALL_TO_ALL] = {all, all},
        [MP_SEND] = {1, 0},
        [MP_RECV] = {0, 1},
    };
    size_t in = parts[c->kind][0], out = parts[c->kind][1];
    c->input = room(in * c->count);
    c->output = room(out * c->count);
    for (size_t i = 0; i < in * c->count; i++)
        ((uint32_t *)c->input.data)[i] = value(c, me->rank, i);
    return (mp_operation){c->kind,   MP_INT32,   MP_SUM, c->peer, 0,
                          &c->input, &c->output, in > 0, out > 0};
}

/* Checks the result and frees the buffers. Returns whether the call succeeded. */
static bool conclude(const member *me, call *c, mp_status status, const mp_error *err) {
    CHECK(status == MP_OK ||
          (me->may_break && status == MP_REMOTE && !strstr(err->message, "timed")));
    for (size_t i = 0; status == MP_OK && i < c->output.nbytes / sizeof(uint32_t); i++)
        CHECK(((uint32_t *)c->output.data)[i] == expected(me, c, i));
    free(c->input.data);
    free(c->output.data);
    return status == MP_OK;
}

/* Starts the calls, runs the last if `habit` says so, and ends each in one of three ways. */
static bool perform(const member *me, call *calls, int count, uint64_t *habit) {
    mp_error err;
    bool is_well = true;
    for (call *c = calls; c < calls + count; c++) {
        mp_operation operation = prepare(me, c);
        mp_status status = c == calls + count - 1 && draw(habit, 2)
                               ? mp_comm_run(me->comm, &operation, &PATIENT, &err)
                               : mp_comm_start(me->comm, &operation, &c->request, &err);
        if (!c->request) is_well &= conclude(me, c, status, &err);
    }
    for (call *c = calls; c < calls + count; c++) {
        if (!c->request) continue;
        uint32_t way = draw(habit, 3);
        /* Other threads do not look for ranks that have gone, or wake for a message's end. */
        bool can_be_left = !me->may_break && c->kind != MP_RECV;
        while (way == 0 && can_be_left && !mp_request_finished(c->request))
            usleep(50);
        while (way == 1 && !mp_comm_poll(me->comm, c->request))
            usleep(50);
        is_well &= conclude(me, c, mp_comm_wait(me->comm, c->request, &PATIENT, &err), &err);
        mp_request_free(c->request);
    }
    return is_well;
}

/* ---- A rank's two threads. `script` is the same on every rank, and `habit` is its own. ---- */

static void *collectives(void *argument) {
    const member *me = argument;
    uint64_t script = me->seed, habit = me->seed + 1 + (uint64_t)me->rank;
    for (int round = 0; round < me->rounds; round++) {
        call calls[IN_FLIGHT] = {0};
        int count = 1 + (int)draw(&script, IN_FLIGHT);
        for (call *c = calls; c < calls + count; c++) {
            c->kind = (mp_kind)draw(&script, MP_SEND);
            c->peer = (int)draw(&script, (uint32_t)me->size);
            c->count = draw_count(&script, 18);
            c->salt = draw(&script, INT32_MAX);
        }
        if (!perform(me, calls, count, &habit)) break;
        atomic_fetch_add_explicit(me->progress, 1, memory_order_relaxed);
    }
    return NULL;
}

static void *messages(void *argument) {
    const member *me = argument;
    uint64_t script = ~me->seed, habit = ~me->seed + 1 + (uint64_t)me->rank;
    for (int round = 0; round < me->rounds; round++) {
        /* Mostly to the next rank, so that this channel goes round. */
        int hop = draw(&script, 4) ? 1 : (int)draw(&script, (uint32_t)me->size);
        call sent = {.kind = MP_SEND, .peer = (me->rank + hop) % me->size};
        sent.count = draw_count(&script, 21);
        sent.salt = draw(&script, INT32_MAX);
        call calls[] = {sent, sent};
        calls[1].kind = MP_RECV;
        calls[1].peer = (me->rank + me->size - hop) % me->size;
        if (!perform(me, calls, 2, &habit)) break;
    }
    return NULL;
}

/* If the group `breaks`, one rank is closed from outside while all are at work. */
static void run_group(int size, double spin_s, int rounds, uint64_t seed, bool breaks) {
    member members[MAX_SIZE];
    pthread_t threads[MAX_SIZE][2];
    _Atomic int progress = 0;
    for (int rank = 0; rank < size; rank++) {
        members[rank] = (member){NULL, rank, size, rounds, seed, breaks, &progress};
        const char *address = rank ? mp_comm_address(members[0].comm) : NULL;
        mp_comm_options options = {rank, size, NULL, address, spin_s};
        CHECK(mp_comm_new(&options, &members[rank].comm, NULL) == MP_OK);
    }
    CHECK(mapped == size);
    for (int rank = 0; rank < size; rank++) {
        CHECK(pthread_create(&threads[rank][0], NULL, collectives, &members[rank]) == 0);
        CHECK(pthread_create(&threads[rank][1], NULL, messages, &members[rank]) == 0);
    }
    while (breaks && atomic_load_explicit(&progress, memory_order_relaxed) < size)
        usleep(100);
    if (breaks) mp_comm_close(members[draw(&seed, (uint32_t)size)].comm);
    for (int rank = 0; rank < size; rank++)
        CHECK(!pthread_join(threads[rank][0], NULL) && !pthread_join(threads[rank][1], NULL));
    CHECK(breaks || progress == size * rounds);
    for (int rank = 0; rank < size; rank++)
        mp_comm_free(members[rank].comm);
}

int main(int argc, char **argv) {
    int rounds = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 10;
    uint64_t seed = (argc > 2 ? strtoull(argv[2], NULL, 10) : 1) << 32U;
    run_group(2, 1e-3, 2 * rounds, seed, false);
    run_group(3, 0, rounds, seed + 100, false);
    run_group(MAX_SIZE, 2e-5, rounds / 2, seed + 200, false);
    for (int turn = 0; turn < rounds / 10; turn++)
        run_group(2 + turn % 3, turn % 2 * 1e-4, INT32_MAX, seed + 300 + (uint64_t)turn, true);
    return 0;
}
