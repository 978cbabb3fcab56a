/* Sends and receives. A message is an envelope and then its bytes, streamed through the channel
 * from its sender to its receiver. A send is finished once the channel has taken all of it. */
#include <string.h>

#include "comm/request.h"

/* Everything in a channel is padded to this, so an envelope never wraps around its end. */
#define GRAIN ((size_t)64)
/* A long message is published in stretches, so that both ends copy at once. */
#define STRETCH_NBYTES ((size_t)128 * 1024)

typedef struct {
    uint64_t nbytes;
    mp_dtype dtype;
    int tag;
} envelope;

static size_t padded(size_t nbytes) {
    return (nbytes + GRAIN - 1) / GRAIN * GRAIN;
}

static char *at(const mp_segment *segment, mp_channel *channel, uint64_t count) {
    return channel->data + (count & (segment->channel_nbytes - 1));
}

/* How much of the message to copy at `count`, when the channel is ready up to `limit`. */
static size_t next_nbytes(const mp_segment *segment, size_t left, uint64_t count, uint64_t limit) {
    size_t to_end = segment->channel_nbytes - (count & (segment->channel_nbytes - 1));
    return mp_smaller(mp_smaller(left, STRETCH_NBYTES), mp_smaller(to_end, limit - count));
}

/* Tells `peer` that a channel has changed, which held `backlog` bytes at its fullest. A small
 * backlog blocks no sender, and costs less to copy in the next call than a thread does to wake. */
static void notify(const mp_segment *segment, int peer, uint64_t backlog) {
    if (backlog >= mp_smaller(STRETCH_NBYTES, segment->channel_nbytes / 2))
        mp_segment_notify(segment, peer);
    else
        mp_bell_ring(&mp_segment_member(segment, peer)->callers);
}

mp_step mp_send_step(mp_request *request, const mp_segment *segment) {
    mp_channel *channel = mp_segment_channel(segment, segment->rank, request->peer);
    mp_buffer message = request->with[0].sent;
    uint64_t written = atomic_load(&channel->written);
    uint64_t limit = atomic_load(&channel->read) + segment->channel_nbytes;
    if (written == limit) return MP_BLOCKED;

    if (!request->opened) {
        envelope sealed = {message.nbytes, request->dtype, request->tag};
        memcpy(at(segment, channel, written), &sealed, sizeof sealed);
        written += GRAIN;
        request->opened = true;
    }
    size_t nbytes = next_nbytes(segment, message.nbytes - request->position, written, limit);
    if (nbytes) memcpy(at(segment, channel, written), message.data + request->position, nbytes);
    request->position += nbytes;
    atomic_store(&channel->written, written + padded(nbytes));
    notify(segment, request->peer, written + padded(nbytes) - atomic_load(&channel->read));
    return request->position == message.nbytes ? MP_COMPLETED : MP_MOVED;
}

static bool expected(const mp_request *request, const mp_segment *segment, envelope sealed,
                     mp_error *err) {
    size_t nbytes = request->with[0].received.nbytes;
    if (sealed.nbytes == nbytes && sealed.dtype == request->dtype && sealed.tag == request->tag)
        return true;
    mp_describe(err,
                "The ranks disagree: rank %d sent %zu elements of %s with tag %d, but rank %d "
                "expects %zu of %s with tag %d. Messages are received in the order they are sent.",
                segment->names[request->peer], (size_t)sealed.nbytes / mp_dtype_size(sealed.dtype),
                mp_dtype_name(sealed.dtype), sealed.tag, segment->names[segment->rank],
                nbytes / mp_dtype_size(request->dtype), mp_dtype_name(request->dtype),
                request->tag);
    return false;
}

mp_step mp_recv_step(mp_request *request, const mp_segment *segment, mp_error *err) {
    mp_channel *channel = mp_segment_channel(segment, request->peer, segment->rank);
    mp_buffer message = request->with[0].received;
    const uint64_t began = atomic_load(&channel->read);
    uint64_t read = began;
    uint64_t limit = atomic_load(&channel->written);
    if (read == limit) return MP_BLOCKED;

    if (!request->opened) {
        envelope sealed;
        memcpy(&sealed, at(segment, channel, read), sizeof sealed);
        if (!expected(request, segment, sealed, err)) return MP_DISAGREED;
        read += GRAIN;
        request->opened = true;
    }
    size_t nbytes = next_nbytes(segment, message.nbytes - request->position, read, limit);
    if (nbytes) memcpy(message.data + request->position, at(segment, channel, read), nbytes);
    request->position += nbytes;
    atomic_store(&channel->read, read + padded(nbytes));
    /* Loaded anew: a sender that has filled the channel since then may be asleep already. */
    notify(segment, request->peer, atomic_load(&channel->written) - began);
    return request->position == message.nbytes ? MP_COMPLETED : MP_MOVED;
}
