/* Which thread moves the requests along, and how it waits.
 *
 * A thread that is inside a call does the work itself. Only while there is none, and requests are
 * unfinished, does a background thread stand in. That one never polls: it sleeps until another
 * rank has news, so it takes a core only to copy. */
#include "comm/comm.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "comm/progress.h"

/* How often a wait looks for dead ranks, its time-out and interruptions. */
static const struct timespec CHECK_INTERVAL = {.tv_nsec = 50000000};
/* A poll holds on to its core for this long. After that it offers it to others between looks. */
static const double BUSY_S = 1e-6;

struct mp_comm {
    pid_t owner;
    double spin_s;
    _Atomic int callers;  /* Threads that hold the lock for a call, want it, or sleep in a wait. */
    pthread_mutex_t lock; /* Guards the rest. */
    bool closed, has_background;
    pthread_t background;
    mp_progress progress;
};

static double seconds(struct timespec time) {
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static double now_s(void) {
    struct timespec time;
    (void)clock_gettime(CLOCK_MONOTONIC, &time);
    return seconds(time);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static mp_member *own_member(const mp_comm *comm) {
    return mp_segment_member(&comm->progress.segment, comm->progress.segment.rank);
}

static void *work_in_background(void *argument) {
    mp_comm *comm = argument;
    pthread_mutex_lock(&comm->lock);
    while (!comm->closed) {
        mp_bell *bell = &own_member(comm)->background;
        uint32_t ticket = mp_bell_ticket(bell);
        if (comm->progress.unfinished && !atomic_load(&comm->callers)) {
            if (mp_progress_step(&comm->progress)) continue;
            mp_bell_arm(bell);
            if (mp_progress_step(&comm->progress)) {
                mp_bell_disarm(bell);
                continue;
            }
        }
        pthread_mutex_unlock(&comm->lock);
        mp_bell_sleep(bell, ticket, NULL);
        pthread_mutex_lock(&comm->lock);
    }
    pthread_mutex_unlock(&comm->lock);
    return NULL;
}

/* The thread blocks every signal, so that they reach a thread that can act on them. */
static void start_background(mp_comm *comm) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    comm->has_background = pthread_create(&comm->background, NULL, work_in_background, comm) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (comm->has_background)
        mp_name_thread(comm->background, "megapar-comm");
    else
        mp_progress_fail(&comm->progress,
                         &(mp_error){"Cannot start a thread for asynchronous operations."});
}

static void enter(mp_comm *comm) {
    atomic_fetch_add(&comm->callers, 1);
    pthread_mutex_lock(&comm->lock);
    if (!comm->closed) mp_bell_disarm(&own_member(comm)->background);
}

/* The last caller hands over. If all is blocked, arming the background thread's bell is enough, so
 * a start that is followed at once by its wait makes no system call. Any other leaves its work to
 * the callers that remain, who may have gone to sleep before there was any. */
static void leave(mp_comm *comm) {
    bool last = atomic_fetch_sub(&comm->callers, 1) == 1;
    if (!last && comm->progress.unfinished) mp_bell_ring(&own_member(comm)->callers);
    if (last && comm->progress.unfinished) {
        mp_bell *bell = &own_member(comm)->background;
        if (!comm->has_background) start_background(comm);
        mp_bell_arm(bell);
        if (mp_progress_step(&comm->progress) && comm->progress.unfinished) mp_bell_ring(bell);
    }
    pthread_mutex_unlock(&comm->lock);
}

static void pause_polling(mp_comm *comm, double idle_s) {
    pthread_mutex_unlock(&comm->lock);
    if (idle_s < BUSY_S)
        relax();
    else
        (void)sched_yield();
    pthread_mutex_lock(&comm->lock);
}

static void sleep_until_news(mp_comm *comm, const mp_request *request) {
    mp_bell *bell = &own_member(comm)->callers;
    uint32_t ticket = mp_bell_ticket(bell);
    mp_bell_arm(bell);
    if (mp_progress_step(&comm->progress) || mp_request_finished(request)) return;
    pthread_mutex_unlock(&comm->lock);
    mp_bell_sleep(bell, ticket, &CHECK_INTERVAL);
    pthread_mutex_lock(&comm->lock);
}

static bool interrupted(mp_comm *comm, const mp_patience *patience) {
    if (!patience->interrupted) return false;
    pthread_mutex_unlock(&comm->lock);
    bool answer = patience->interrupted(patience->context);
    pthread_mutex_lock(&comm->lock);
    return answer;
}

static void time_out(mp_comm *comm, const mp_request *request, double timeout_s) {
    char reason[64];
    (void)snprintf(reason, sizeof reason, "timed out after %g s", timeout_s);
    mp_progress_give_up(&comm->progress, request, reason);
}

/* Works until the request is finished, and returns true; or until it is interrupted. */
static bool drive(mp_comm *comm, const mp_request *request, const mp_patience *patience) {
    if (mp_request_finished(request)) return true;
    const double began_s = now_s();
    double moved_s = began_s, checked_s = began_s;
    for (;;) {
        bool moved = mp_progress_step(&comm->progress);
        if (mp_request_finished(request)) return true;
        double time_s = now_s();
        if (moved) moved_s = time_s;
        if (time_s - checked_s >= seconds(CHECK_INTERVAL)) {
            checked_s = time_s;
            if (interrupted(comm, patience)) return false;
            mp_progress_check_ranks(&comm->progress, request);
            if (time_s - began_s >= patience->timeout_s && !mp_request_finished(request))
                time_out(comm, request, patience->timeout_s);
        } else if (time_s - moved_s > comm->spin_s) {
            sleep_until_news(comm, request);
        } else if (!moved) {
            pause_polling(comm, time_s - moved_s);
        }
    }
}

static mp_status outcome(const mp_comm *comm, const mp_request *request, mp_error *err) {
    return request->failed ? mp_fail(err, MP_REMOTE, "%s", comm->progress.cause.message) : MP_OK;
}

static bool forked(const mp_comm *comm) {
    return getpid() != comm->owner;
}

static mp_status refuse_child(mp_error *err) {
    return mp_fail(err, MP_REMOTE, "A forked process cannot use its parent's process group.");
}

static mp_status new_request(const mp_comm *comm, const mp_operation *operation, mp_request **out,
                             mp_error *err) {
    const mp_segment *segment = &comm->progress.segment;
    *out = NULL;
    if (forked(comm)) return refuse_child(err);
    return mp_request_new(operation, segment->rank, segment->size, out, err);
}

mp_status mp_comm_run(mp_comm *comm, const mp_operation *operation, const mp_patience *patience,
                      mp_error *err) {
    mp_request *request;
    mp_status status = new_request(comm, operation, &request, err);
    if (status != MP_OK) return status;
    enter(comm);
    mp_progress_add(&comm->progress, request);
    status = drive(comm, request, patience) ? outcome(comm, request, err) : MP_ABORTED;
    if (!mp_request_finished(request))
        mp_progress_give_up(&comm->progress, request, "was interrupted");
    leave(comm);
    mp_request_free(request);
    return status;
}

mp_status mp_comm_start(mp_comm *comm, const mp_operation *operation, mp_request **out,
                        mp_error *err) {
    mp_request *request;
    mp_status status = new_request(comm, operation, &request, err);
    *out = NULL;
    if (status != MP_OK) return status;
    enter(comm);
    mp_progress_add(&comm->progress, request);
    /* Copying a channel's worth costs less than waking a thread to do it. A collective gets only
     * its first round, since the point of starting one is to compute meanwhile. */
    uint64_t allowance = mp_is_message(request->kind) ? comm->progress.segment.channel_nbytes : 0;
    while (mp_progress_step_toward(&comm->progress, request) && request->position < allowance) {
    }
    status = outcome(comm, request, err);
    leave(comm);
    if (status == MP_OK)
        *out = request;
    else
        mp_request_free(request);
    return status;
}

mp_status mp_comm_wait(mp_comm *comm, mp_request *request, const mp_patience *patience,
                       mp_error *err) {
    if (mp_request_finished(request)) return outcome(comm, request, err);
    if (forked(comm)) return refuse_child(err);
    enter(comm);
    mp_status status = drive(comm, request, patience) ? outcome(comm, request, err) : MP_ABORTED;
    leave(comm);
    return status;
}

bool mp_comm_poll(mp_comm *comm, mp_request *request) {
    if (!mp_request_finished(request) && !forked(comm)) {
        enter(comm);
        mp_progress_step(&comm->progress);
        mp_progress_check_ranks(&comm->progress, request);
        leave(comm);
    }
    return mp_request_finished(request);
}

mp_status mp_comm_new(const mp_comm_options *options, mp_comm **out, mp_error *err) {
    *out = NULL;
    if (options->size > MP_COMM_MAX_RANKS || options->rank < 0 || options->rank >= options->size)
        return mp_fail(err, MP_INVALID, "There is no rank %d in a group of %d (at most %d ranks).",
                       options->rank, options->size, MP_COMM_MAX_RANKS);
    if ((options->rank == 0) != (options->address == NULL))
        return mp_fail(err, MP_INVALID, "Every rank but the first needs the first one's address.");
    mp_comm *comm = calloc(1, sizeof *comm);
    if (!comm) return mp_fail(err, MP_NO_MEMORY, "Out of memory.");
    mp_status status = mp_segment_open(&comm->progress.segment, options, err);
    if (status != MP_OK) {
        free(comm);
        return status;
    }
    comm->owner = getpid();
    comm->spin_s = options->spin_s;
    comm->progress.round = 1; /* Fresh memory reads as round 0. */
    pthread_mutex_init(&comm->lock, NULL);
    *out = comm;
    return MP_OK;
}

const char *mp_comm_address(const mp_comm *comm) {
    return comm->progress.segment.address;
}

void mp_comm_close(mp_comm *comm) {
    if (forked(comm)) return;
    enter(comm);
    bool was_open = !comm->closed;
    if (was_open) {
        comm->closed = true;
        mp_progress_fail(&comm->progress, &(mp_error){"The process group has been destroyed."});
        mp_bell_wake(&own_member(comm)->background);
    }
    leave(comm);
    if (!was_open) return;
    if (comm->has_background) pthread_join(comm->background, NULL);
    /* A caller that wakes after this finds its request finished, and touches the memory no more. */
    mp_segment_close(&comm->progress.segment);
}

void mp_comm_free(mp_comm *comm) {
    if (!comm) return;
    if (!forked(comm)) { /* A child has neither the mapping nor the thread. */
        mp_comm_close(comm);
        pthread_mutex_destroy(&comm->lock);
    }
    free(comm);
}
