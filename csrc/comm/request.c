/* Turns any operation into one form: the bytes sent to each rank, and those received from it. */
#include "comm/request.h"

#include <stdlib.h>

/* How the inputs, or the outputs, relate to the ranks. */
typedef enum {
    NONE,
    WHOLE, /* One buffer, for every rank. */
    PARTS, /* A part for each rank. */
    PEER,  /* One buffer, for the root or the other end. */
} spread;

static const struct {
    const char *name;
    spread inputs, outputs;
} KINDS[] = {
    [MP_BARRIER] = {"barrier", NONE, NONE},
    [MP_BROADCAST] = {"broadcast", WHOLE, PEER},
    [MP_ALL_REDUCE] = {"all_reduce", WHOLE, WHOLE},
    [MP_REDUCE] = {"reduce", PEER, WHOLE},
    [MP_REDUCE_SCATTER] = {"reduce_scatter", PARTS, WHOLE},
    [MP_ALL_GATHER] = {"all_gather", WHOLE, PARTS},
    [MP_GATHER] = {"gather", PEER, PARTS},
    [MP_SCATTER] = {"scatter", PARTS, PEER},
    [MP_ALL_TO_ALL] = {"all_to_all", PARTS, PARTS},
    [MP_SEND] = {"send", PEER, NONE},
    [MP_RECV] = {"recv", NONE, PEER},
};

const char *mp_kind_name(mp_kind kind) {
    return KINDS[kind].name;
}

typedef struct {
    const char *noun;
    spread how;
    const mp_buffer *buffers;
    int count;
} side;

static mp_status check_side(const mp_operation *operation, side given, int size, mp_error *err) {
    const char *name = mp_kind_name(operation->kind);
    size_t unit = mp_dtype_size(operation->dtype);
    int expected = given.how == PARTS && given.count != 1 ? size : given.how != NONE;
    if (given.count != expected)
        return mp_fail(err, MP_INVALID, "%s takes %d %s tensors on this rank, but got %d.", name,
                       expected, given.noun, given.count);
    for (int i = 0; i < given.count; i++)
        if (given.buffers[i].nbytes % unit || (uintptr_t)given.buffers[i].data % unit)
            return mp_fail(err, MP_INVALID, "The %s of %s is not aligned to its %s elements.",
                           given.noun, name, mp_dtype_name(operation->dtype));
    if (given.how == PARTS && given.count == 1 && given.buffers->nbytes / unit % (size_t)size)
        return mp_fail(err, MP_INVALID,
                       "The %s of %s has %zu elements, which %d ranks cannot share equally.",
                       given.noun, name, given.buffers->nbytes / unit, size);
    return MP_OK;
}

static mp_buffer share_of(side given, int rank, int size, int peer) {
    if (given.how == NONE || (given.how == PEER && rank != peer)) return (mp_buffer){0};
    if (given.how != PARTS) return given.buffers[0];
    if (given.count > 1) return given.buffers[rank];
    size_t nbytes = given.buffers->nbytes / (size_t)size;
    return (mp_buffer){nbytes ? given.buffers->data + (size_t)rank * nbytes : NULL, nbytes};
}

static bool overlap_askew(mp_buffer a, mp_buffer b) {
    uintptr_t first = (uintptr_t)a.data, second = (uintptr_t)b.data;
    return a.nbytes && b.nbytes && first != second && first < second + b.nbytes &&
           second < first + a.nbytes;
}

/* A round reads the same stretch of every input before it writes that stretch of any output. So
 * buffers that begin together may overlap, and others would be overwritten before they are read. */
static mp_status check_overlap(const mp_request *request, int size, mp_error *err) {
    int inputs = KINDS[request->kind].inputs == WHOLE ? 1 : size;
    int outputs = KINDS[request->kind].outputs == WHOLE ? 1 : size;
    for (int i = 0; i < inputs; i++)
        for (int j = 0; j < outputs; j++)
            if (overlap_askew(request->with[i].sent, request->with[j].received))
                return mp_fail(err, MP_INVALID,
                               "The input and output of %s overlap, but not part for part. "
                               "Pass a copy of the input.",
                               mp_kind_name(request->kind));
    return MP_OK;
}

static mp_status check_own_share(const mp_request *request, int rank, mp_error *err) {
    size_t unit = mp_dtype_size(request->dtype);
    mp_exchange own = request->with[rank];
    if (own.sent.nbytes == own.received.nbytes) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "In %s, this rank's share has %zu elements in the input but %zu in the output.",
                   mp_kind_name(request->kind), own.sent.nbytes / unit, own.received.nbytes / unit);
}

static mp_status check_arguments(const mp_operation *operation, int size, mp_error *err) {
    if ((unsigned)operation->kind >= MP_KIND_COUNT || (unsigned)operation->dtype > MP_OPAQUE ||
        (unsigned)operation->reduction >= MP_REDUCTION_COUNT)
        return mp_fail(err, MP_INVALID, "Unknown kind of operation, dtype or reduction.");
    const char *name = mp_kind_name(operation->kind);
    if (operation->peer < 0 || operation->peer >= size)
        return mp_fail(err, MP_INVALID, "%s names rank %d of a group of %d.", name, operation->peer,
                       size);
    if (mp_is_reduction(operation->kind) && !mp_can_reduce(operation->dtype, operation->reduction))
        return mp_fail(err, MP_INVALID, "%s cannot take the %s of %s tensors. Convert them first.",
                       name, mp_reduction_name(operation->reduction),
                       operation->dtype == MP_OPAQUE ? "these" : mp_dtype_name(operation->dtype));
    return MP_OK;
}

mp_status mp_request_new(const mp_operation *operation, int rank, int size, mp_request **out,
                         mp_error *err) {
    *out = NULL;
    mp_status status = check_arguments(operation, size, err);
    if (status != MP_OK) return status;

    mp_kind kind = operation->kind;
    int peer = operation->peer;
    side inputs = {"input", KINDS[kind].inputs, operation->inputs, operation->input_count};
    side outputs = {"output", KINDS[kind].outputs, operation->outputs, operation->output_count};
    /* If all ranks receive from the root, only the root sends; and the reverse. */
    if (rank != peer && KINDS[kind].outputs == PEER) inputs.how = NONE;
    if (rank != peer && KINDS[kind].inputs == PEER) outputs.how = NONE;
    status = check_side(operation, inputs, size, err);
    if (status == MP_OK) status = check_side(operation, outputs, size, err);
    if (status != MP_OK) return status;

    int exchanges = mp_is_message(kind) ? 1 : size;
    mp_request *request = malloc(sizeof *request + (size_t)exchanges * sizeof(mp_exchange));
    if (!request) return mp_fail(err, MP_NO_MEMORY, "Out of memory.");
    *request = (mp_request){.kind = kind,
                            .dtype = operation->dtype,
                            .reduction = operation->reduction,
                            .peer = peer,
                            .tag = operation->tag};
    for (int i = 0; i < exchanges; i++) {
        int other = mp_is_message(kind) ? peer : i;
        request->with[i].sent = share_of(inputs, other, size, peer);
        request->with[i].received = share_of(outputs, other, size, peer);
    }
    if (!mp_is_message(kind)) {
        status = check_own_share(request, rank, err);
        if (status == MP_OK) status = check_overlap(request, size, err);
    }
    if (status == MP_OK)
        *out = request;
    else
        free(request);
    return status;
}

bool mp_request_finished(const mp_request *request) {
    return atomic_load_explicit(&request->finished, memory_order_acquire);
}

void mp_request_free(mp_request *request) {
    free(request);
}
