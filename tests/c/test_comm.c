/* Ranks are threads here, each with its own communicator, except where one has to die. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "comm/comm.h"

enum { MAX_SIZE = 5, ROUNDS = 40 };
static const mp_patience PATIENT = {.timeout_s = 30};

static void open_all(mp_comm **comms, int size, double spin_s) {
    for (int rank = 0; rank < size; rank++) {
        mp_comm_options options = {rank, size, NULL, rank ? mp_comm_address(comms[0]) : NULL,
                                   spin_s};
        CHECK(mp_comm_new(&options, &comms[rank], NULL) == MP_OK);
    }
}

static void free_all(mp_comm **comms, int size) {
    for (int rank = 0; rank < size; rank++)
        mp_comm_free(comms[rank]);
}

static uint32_t value(int rank, size_t index) {
    return (uint32_t)(index * 2654435761U) + (uint32_t)rank * 40503U;
}

static uint32_t sum(int size, size_t index) {
    uint32_t total = 0;
    for (int rank = 0; rank < size; rank++)
        total += value(rank, index);
    return total;
}

/* Of the exact size, so that a sanitizer sees any overrun. */
static mp_buffer filled(int rank, size_t count) {
    uint32_t *data = malloc(count ? count * sizeof *data : 1);
    CHECK(data);
    for (size_t i = 0; i < count; i++)
        data[i] = value(rank, i);
    return (mp_buffer){(char *)data, count * sizeof *data};
}

static uint32_t item(mp_buffer buffer, size_t index) {
    return ((const uint32_t *)buffer.data)[index];
}

static mp_operation operation(mp_kind kind, const mp_buffer *input, const mp_buffer *output,
                              int peer) {
    return (mp_operation){kind, MP_INT32, MP_SUM, peer, 0, input, output, !!input, !!output};
}

static mp_request *start(mp_comm *comm, mp_operation what) {
    mp_request *request;
    CHECK(mp_comm_start(comm, &what, &request, NULL) == MP_OK);
    return request;
}

static mp_status finish(mp_comm *comm, mp_request *request, mp_error *err) {
    mp_status status = mp_comm_wait(comm, request, &PATIENT, err);
    mp_request_free(request);
    return status;
}

typedef struct {
    mp_comm *comm;
    int rank, size;
} member;

/* Messages and collectives in flight together, with a blocking call queued behind them. */
static void mixed_round(member me, size_t count, bool waits) {
    int left = (me.rank + me.size - 1) % me.size, right = (me.rank + 1) % me.size;
    size_t size = (size_t)me.size, own = (size_t)me.rank * count;
    mp_buffer total = filled(me.rank, count), sent = filled(me.rank, count);
    mp_buffer received = filled(-1, count), flat = filled(me.rank, size * count);
    mp_buffer part = {flat.data + own * sizeof(uint32_t), count * sizeof(uint32_t)};
    mp_request *requests[] = {
        start(me.comm, operation(MP_RECV, NULL, &received, left)),
        start(me.comm, operation(MP_ALL_REDUCE, &total, &total, 0)),
        start(me.comm, operation(MP_SEND, &sent, NULL, right)),
        start(me.comm, operation(MP_REDUCE_SCATTER, &flat, &part, 0)),
    };
    for (int i = 0; i < 4 && !waits; i++) /* Only the background thread can end this. */
        while (!mp_request_finished(requests[i]))
            usleep(50);
    mp_operation gather = operation(MP_ALL_GATHER, &part, &flat, 0);
    CHECK(mp_comm_run(me.comm, &gather, &PATIENT, NULL) == MP_OK);
    for (int i = 0; i < 4; i++)
        CHECK(finish(me.comm, requests[i], NULL) == MP_OK);

    for (size_t i = 0; i < count; i++)
        CHECK(item(total, i) == sum(me.size, i) && item(received, i) == value(left, i));
    for (size_t i = 0; i < size * count; i++)
        CHECK(item(flat, i) == sum(me.size, i));
    free(total.data);
    free(sent.data);
    free(received.data);
    free(flat.data);
}

static void *mixed_rounds(void *argument) {
    member me = *(member *)argument;
    uint32_t state = 1; /* The same sizes on every rank. */
    for (int round = 0; round < ROUNDS; round++) {
        state = state * 1664525U + 1013904223U;
        mixed_round(me, (state >> 8U) % (1U << (unsigned)round % 20U), (round + me.rank) % 3 != 0);
    }
    return NULL;
}

static void test_mixed_traffic(int size, double spin_s) {
    mp_comm *comms[MAX_SIZE];
    member members[MAX_SIZE];
    pthread_t threads[MAX_SIZE];
    open_all(comms, size, spin_s);
    for (int rank = 0; rank < size; rank++) {
        members[rank] = (member){comms[rank], rank, size};
        CHECK(pthread_create(&threads[rank], NULL, mixed_rounds, &members[rank]) == 0);
    }
    for (int rank = 0; rank < size; rank++)
        CHECK(pthread_join(threads[rank], NULL) == 0);
    free_all(comms, size);
}

/* The most ranks have the smallest slots and channels. */
static void test_the_largest_group(void) {
    enum { SIZE = MP_COMM_MAX_RANKS, COUNT = 70001 };
    mp_comm *comms[SIZE];
    mp_buffer buffers[SIZE];
    mp_request *requests[SIZE];
    open_all(comms, SIZE, 0);
    for (int rank = 0; rank < SIZE; rank++) {
        buffers[rank] = filled(rank, COUNT);
        requests[rank] =
            start(comms[rank], operation(MP_ALL_REDUCE, &buffers[rank], &buffers[rank], 0));
    }
    for (int rank = 0; rank < SIZE; rank++) {
        CHECK(finish(comms[rank], requests[rank], NULL) == MP_OK);
        CHECK(memcmp(buffers[rank].data, buffers[0].data, buffers[0].nbytes) == 0);
    }
    for (size_t i = 0; i < COUNT; i++)
        CHECK(item(buffers[0], i) == sum(SIZE, i));
    for (int rank = 0; rank < SIZE; rank++)
        free(buffers[rank].data);
    free_all(comms, SIZE);
}

static void test_a_disagreement_fails_everything_unfinished(void) {
    mp_comm *comms[2];
    mp_error err;
    mp_buffer three = filled(0, 3), four = filled(1, 4);
    open_all(comms, 2, 0);
    mp_request *bystander = start(comms[0], operation(MP_RECV, NULL, &four, 1));
    mp_request *first = start(comms[0], operation(MP_ALL_REDUCE, &three, &three, 0));
    mp_operation second = operation(MP_ALL_REDUCE, &four, &four, 0);
    CHECK(mp_comm_run(comms[1], &second, &PATIENT, &err) == MP_REMOTE);
    CHECK(finish(comms[0], first, &err) == MP_REMOTE && strstr(err.message, "size"));
    CHECK(finish(comms[0], bystander, &err) == MP_REMOTE && strstr(err.message, "size"));
    free_all(comms, 2);
    free(three.data);
    free(four.data);
}

static void *close_soon(void *comm) {
    usleep(5000);
    mp_comm_close(comm);
    return NULL;
}

static void test_closing_ends_a_wait(void) {
    mp_comm *comms[2];
    mp_error err;
    pthread_t closer;
    mp_operation barrier = operation(MP_BARRIER, NULL, NULL, 0);
    open_all(comms, 2, 0);
    mp_request *request = start(comms[0], barrier);
    CHECK(pthread_create(&closer, NULL, close_soon, comms[0]) == 0);
    CHECK(finish(comms[0], request, &err) == MP_REMOTE && strstr(err.message, "destroyed"));
    CHECK(pthread_join(closer, NULL) == 0);
    CHECK(mp_comm_run(comms[0], &barrier, &PATIENT, &err) == MP_REMOTE);
    free_all(comms, 2);
}

static void test_a_killed_rank_is_named(void) {
    mp_comm *comm;
    mp_error err;
    mp_operation barrier = operation(MP_BARRIER, NULL, NULL, 0);
    CHECK(mp_comm_new(&(mp_comm_options){.size = 2}, &comm, NULL) == MP_OK);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        mp_comm_options options = {.rank = 1, .size = 2, .address = mp_comm_address(comm)};
        if (mp_comm_new(&options, &comm, NULL) == MP_OK)
            mp_comm_run(comm, &barrier, &PATIENT, NULL);
        (void)raise(SIGKILL);
    }
    CHECK(mp_comm_run(comm, &barrier, &PATIENT, &err) == MP_OK);
    CHECK(mp_comm_run(comm, &barrier, &PATIENT, &err) == MP_REMOTE);
    CHECK(strstr(err.message, "Rank 1 has exited or was killed"));
    CHECK(waitpid(child, NULL, 0) == child);
    mp_comm_free(comm);
}

static void test_failures_to_join(void) {
    mp_comm *first, *second;
    char stale[64];
    struct rlimit files;
    CHECK(mp_comm_new(&(mp_comm_options){.size = 2}, &first, NULL) == MP_OK);
    (void)snprintf(stale, sizeof stale, "%s", mp_comm_address(first));
    mp_comm_options options = {.rank = 1, .size = 3, .address = stale};
    CHECK(mp_comm_new(&options, &second, NULL) == MP_INVALID && !second);
    mp_comm_free(first);

    /* The same process and descriptor, but another communicator. */
    CHECK(mp_comm_new(&(mp_comm_options){.size = 3}, &first, NULL) == MP_OK);
    CHECK(mp_comm_new(&options, &second, NULL) == MP_SYSTEM && !second);

    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, files.rlim_max}) == 0);
    options.address = mp_comm_address(first);
    CHECK(mp_comm_new(&options, &second, NULL) == MP_SYSTEM);
    CHECK(mp_comm_new(&(mp_comm_options){.size = 1}, &second, NULL) == MP_SYSTEM);
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
    mp_comm_free(first);
}

int main(void) {
    test_a_killed_rank_is_named();
    test_failures_to_join();
    test_mixed_traffic(1, 0);
    test_mixed_traffic(2, 1e-4);
    test_mixed_traffic(MAX_SIZE, 0);
    test_the_largest_group();
    test_a_disagreement_fails_everything_unfinished();
    test_closing_ends_a_wait();
    return 0;
}
