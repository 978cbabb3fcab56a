/* The memory that the ranks of a communicator share, and who is still attached to it.
 *
 * It is an anonymous file (memfd): it has no path, takes nothing from /dev/shm, and goes with the
 * last process that holds it. Others open it through /proc, which admits only the same user.
 * Its size is under 200 MiB for any number of ranks, and a page costs memory only once used. */
#ifndef MP_SEGMENT_H
#define MP_SEGMENT_H

#include <stdalign.h>

#include "comm/bell.h"
#include "comm/comm.h"

/* Words that different ranks write lie this far apart: processors fetch cache lines in pairs. */
enum { MP_LINE = 128 };

typedef struct {
    alignas(MP_LINE) mp_bell callers; /* Threads that wait for a request. */
    mp_bell background;               /* The thread that works while nobody waits. */
    _Atomic int pid;                  /* 0 until the rank joins. */
    _Atomic bool closed;
} mp_member;

/* What one rank offers in one round of a collective. Its data follow: see mp_segment_data. */
typedef struct {
    _Atomic uint64_t round; /* Stored last, to publish the rest. */
    /* The remainder describes the collective, and is written in its first round only. */
    uint8_t kind, dtype, reduction, root;
    uint64_t rounds;
    struct {
        uint64_t sent_nbytes, received_nbytes;
    } with[];
} mp_slot;

/* A ring of bytes from one rank to another. The counts only grow. */
typedef struct {
    alignas(MP_LINE) _Atomic uint64_t written;
    alignas(MP_LINE) _Atomic uint64_t read;
    alignas(MP_LINE) char data[];
} mp_channel;

/* One rank's view of the memory. */
typedef struct {
    int rank, size;
    int names[MP_COMM_MAX_RANKS];
    char address[64];
    int fd;
    char *base;
    size_t nbytes;
    size_t slots_offset, slot_header_nbytes;
    size_t slot_nbytes, cell_nbytes;        /* A slot has room for one cell for each rank. */
    size_t channels_offset, channel_nbytes; /* The latter is a power of two. */
} mp_segment;

/* Creates the memory on rank 0, and joins it on the others. On failure nothing is left open. */
mp_status mp_segment_open(mp_segment *segment, const mp_comm_options *options, mp_error *err);

/* Tells the others that this rank has left. Only for the process that opened the segment. */
void mp_segment_close(mp_segment *segment);

mp_member *mp_segment_member(const mp_segment *segment, int rank);

/* A rank has two slots, and uses them in turn. */
mp_slot *mp_segment_slot(const mp_segment *segment, int rank, uint64_t round);
char *mp_segment_data(const mp_segment *segment, int rank, uint64_t round);

mp_channel *mp_segment_channel(const mp_segment *segment, int sender, int receiver);

/* Wakes whichever threads of `rank` sleep for want of news. */
void mp_segment_notify(const mp_segment *segment, int rank);

/* How `rank` has left, such as "has exited or was killed", or NULL if it has not. */
const char *mp_segment_departure(const mp_segment *segment, int rank);

/* Records why the communicator is broken, unless a rank already has, and notifies every rank. */
void mp_segment_set_fault(const mp_segment *segment, const mp_error *cause);

/* The recorded cause, or NULL. Valid until the segment is closed. */
const mp_error *mp_segment_fault(const mp_segment *segment);

#endif
