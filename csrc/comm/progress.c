#include "comm/progress.h"

#include <stdio.h>

static mp_queue *queue_of(mp_progress *progress, const mp_request *request) {
    if (!mp_is_message(request->kind)) return &progress->queues[0];
    return &progress->queues[1 + 2 * request->peer + (request->kind == MP_RECV)];
}

static int queue_count(const mp_progress *progress) {
    return 1 + 2 * progress->segment.size;
}

/* The owner may free the request as soon as it is marked, so that comes last. */
static void finish_first(mp_progress *progress, mp_queue *queue, bool failed) {
    mp_request *request = queue->first;
    queue->first = request->next;
    progress->unfinished--;
    request->failed = failed;
    atomic_store_explicit(&request->finished, true, memory_order_release);
}

void mp_progress_fail(mp_progress *progress, const mp_error *cause) {
    if (!progress->broken) progress->cause = *cause;
    progress->broken = true;
    for (int i = 0; i < queue_count(progress); i++)
        while (progress->queues[i].first)
            finish_first(progress, &progress->queues[i], true);
}

static bool adopt_fault(mp_progress *progress) {
    const mp_error *fault = mp_segment_fault(&progress->segment);
    if (fault) mp_progress_fail(progress, fault);
    return fault != NULL;
}

static void fail_everywhere(mp_progress *progress, const mp_error *cause) {
    mp_segment_set_fault(&progress->segment, cause);
    if (!adopt_fault(progress)) mp_progress_fail(progress, cause);
}

void mp_progress_add(mp_progress *progress, mp_request *request) {
    mp_queue *queue = queue_of(progress, request);
    if (queue->first)
        queue->last->next = request;
    else
        queue->first = request;
    queue->last = request;
    progress->unfinished++;
    if (progress->broken)
        finish_first(progress, queue, true);
    else
        adopt_fault(progress);
}

static bool step_queue(mp_progress *progress, mp_queue *queue) {
    mp_request *request = queue->first;
    if (!request) return false;
    mp_error cause;
    mp_step step;
    if (request->kind == MP_SEND)
        step = mp_send_step(request, &progress->segment);
    else if (request->kind == MP_RECV)
        step = mp_recv_step(request, &progress->segment, &cause);
    else
        step = mp_collective_step(request, &progress->segment, &progress->round, &cause);
    if (step == MP_COMPLETED) finish_first(progress, queue, false);
    if (step == MP_DISAGREED) fail_everywhere(progress, &cause);
    return step != MP_BLOCKED;
}

bool mp_progress_step_toward(mp_progress *progress, const mp_request *request) {
    return step_queue(progress, queue_of(progress, request));
}

bool mp_progress_step(mp_progress *progress) {
    if (!progress->unfinished) return false;
    bool changed = false;
    for (int i = 0; i < queue_count(progress); i++)
        changed |= step_queue(progress, &progress->queues[i]);
    return changed || adopt_fault(progress);
}

static bool awaits(const mp_progress *progress, const mp_request *request, int rank) {
    if (mp_is_message(request->kind)) return rank == request->peer;
    return rank != progress->segment.rank &&
           !mp_collective_arrived(&progress->segment, rank, progress->round);
}

void mp_progress_check_ranks(mp_progress *progress, const mp_request *request) {
    const mp_segment *segment = &progress->segment;
    for (int rank = 0; rank < segment->size && !mp_request_finished(request); rank++) {
        if (!awaits(progress, request, rank)) continue;
        const char *departure = mp_segment_departure(segment, rank);
        if (!departure) continue;
        /* It may have done its part just before it left. */
        if (mp_progress_step_toward(progress, request) || !awaits(progress, request, rank)) return;
        mp_error cause;
        mp_describe(&cause, "Rank %d %s, while rank %d waits for it in %s.", segment->names[rank],
                    departure, segment->names[segment->rank], mp_kind_name(request->kind));
        fail_everywhere(progress, &cause);
    }
}

void mp_progress_give_up(mp_progress *progress, const mp_request *request, const char *reason) {
    const mp_segment *segment = &progress->segment;
    char awaited[256] = "";
    size_t length = 0;
    for (int rank = 0; rank < segment->size && length < sizeof awaited; rank++)
        if (awaits(progress, request, rank))
            length += (size_t)snprintf(awaited + length, sizeof awaited - length, "%s rank %d",
                                       length ? "," : ", waiting for", segment->names[rank]);
    mp_error cause;
    mp_describe(&cause, "Rank %d %s in %s%s.", segment->names[segment->rank], reason,
                mp_kind_name(request->kind), awaited);
    fail_everywhere(progress, &cause);
}
