#include "comm/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

/* A round moves this much between two ranks: it must fit in cache, yet outweigh the handshake. */
#define CELL_NBYTES (128 * KIB)
#define ROOMY_SLOT_NBYTES (512 * KIB) /* Half of a core's own cache. */
#define ALL_SLOTS_NBYTES (64 * MIB)
/* Several activations fit in a channel, so that a pipeline's sends finish as they start. */
#define CHANNEL_NBYTES (4 * MIB)
#define ALL_CHANNELS_NBYTES (128 * MIB)

enum { NO_FAULT, FAULT_CLAIMED, FAULT_WRITTEN };

/* The start of the memory. The slots follow, then the channels. */
typedef struct {
    _Atomic int fault_state;
    mp_error fault;
    mp_member members[];
} header;

static size_t round_up(size_t nbytes, size_t unit) {
    return (nbytes + unit - 1) / unit * unit;
}

static void lay_out(mp_segment *segment) {
    size_t size = (size_t)segment->size;
    segment->cell_nbytes = size * CELL_NBYTES > ROOMY_SLOT_NBYTES ? CELL_NBYTES / 2 : CELL_NBYTES;
    while (2 * size * size * segment->cell_nbytes > ALL_SLOTS_NBYTES)
        segment->cell_nbytes /= 2;
    segment->channel_nbytes = CHANNEL_NBYTES;
    while (size * size * segment->channel_nbytes > ALL_CHANNELS_NBYTES)
        segment->channel_nbytes /= 2;

    segment->slot_nbytes = size * segment->cell_nbytes;
    segment->slot_header_nbytes = round_up(sizeof(mp_slot) + size * 2 * sizeof(uint64_t), MP_LINE);
    segment->slots_offset = sizeof(header) + size * sizeof(mp_member);
    segment->channels_offset =
        segment->slots_offset + 2 * size * (segment->slot_header_nbytes + segment->slot_nbytes);
    segment->nbytes =
        segment->channels_offset + size * size * (sizeof(mp_channel) + segment->channel_nbytes);
}

static mp_status system_failure(mp_error *err, const char *call) {
    return mp_fail(err, MP_SYSTEM, "Cannot share memory: %s failed: %s.", call, strerror(errno));
}

/* An address is "<random name>@<pid>/fd/<descriptor>". */
static mp_status create_file(mp_segment *segment, mp_error *err) {
    mp_file_name name;
    segment->fd = mp_memory_file_new(&name);
    if (segment->fd < 0) return system_failure(err, "memfd_create");
    if (fchmod(segment->fd, S_IRUSR | S_IWUSR)) return system_failure(err, "fchmod");
    if (ftruncate(segment->fd, (off_t)segment->nbytes)) return system_failure(err, "ftruncate");
    (void)snprintf(segment->address, sizeof segment->address, "%s@%d/fd/%d", name.text,
                   (int)getpid(), segment->fd);
    return MP_OK;
}

static mp_status open_file(mp_segment *segment, const char *address, mp_error *err) {
    const char *at = strchr(address, '@');
    if (!at || strlen(address) >= sizeof segment->address)
        return mp_fail(err, MP_INVALID, "'%s' is not the address of a communicator.", address);
    mp_file_name name;
    (void)snprintf(segment->address, sizeof segment->address, "%s", address);
    (void)snprintf(name.text, sizeof name.text, "%.*s", (int)(at - address), address);
    segment->fd = mp_memory_file_open(&name, at + 1);
    if (segment->fd < 0 && errno == ESRCH)
        return mp_fail(err, MP_SYSTEM, "Cannot share memory: rank %d is on another host or hidden.",
                       segment->names[0]);
    if (segment->fd < 0) return system_failure(err, "open");

    struct stat file;
    if (fstat(segment->fd, &file)) return system_failure(err, "fstat");
    if (file.st_uid != geteuid())
        return mp_fail(err, MP_SYSTEM, "Cannot share memory: it is another user's.");
    if ((size_t)file.st_size != segment->nbytes)
        return mp_fail(err, MP_INVALID,
                       "Rank %d expects a group of %d ranks, but rank %d does not.",
                       segment->names[segment->rank], segment->size, segment->names[0]);
    return MP_OK;
}

/* A rank's sign of life is a record lock on the byte of its number. The kernel drops the lock
 * however the process ends, even before it is reaped, and a forked child does not inherit it. */
static struct flock life_lock(int rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

static mp_status attach(mp_segment *segment, mp_error *err) {
    struct flock lock = life_lock(segment->rank);
    if (fcntl(segment->fd, F_SETLK, &lock)) return system_failure(err, "fcntl");
    void *base = mmap(NULL, segment->nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment->fd, 0);
    if (base == MAP_FAILED) return system_failure(err, "mmap");
    /* Data-loader workers have no use for it, and a core dump would fill in every page. */
    mp_keep_to_this_process(base, segment->nbytes);
    segment->base = base;
    atomic_store(&mp_segment_member(segment, segment->rank)->pid, (int)getpid());
    return MP_OK;
}

mp_status mp_segment_open(mp_segment *segment, const mp_comm_options *options, mp_error *err) {
    *segment = (mp_segment){.rank = options->rank, .size = options->size, .fd = -1};
    for (int rank = 0; rank < options->size; rank++)
        segment->names[rank] = options->names ? options->names[rank] : rank;
    lay_out(segment);
    mp_status status =
        options->address ? open_file(segment, options->address, err) : create_file(segment, err);
    if (status == MP_OK) status = attach(segment, err);
    if (status != MP_OK && segment->fd >= 0) (void)close(segment->fd);
    return status;
}

void mp_segment_close(mp_segment *segment) {
    atomic_store(&mp_segment_member(segment, segment->rank)->closed, true);
    for (int rank = 0; rank < segment->size; rank++)
        mp_segment_notify(segment, rank);
    (void)munmap(segment->base, segment->nbytes);
    (void)close(segment->fd);
    segment->base = NULL;
    segment->fd = -1;
}

mp_member *mp_segment_member(const mp_segment *segment, int rank) {
    return &((header *)segment->base)->members[rank];
}

mp_slot *mp_segment_slot(const mp_segment *segment, int rank, uint64_t round) {
    size_t index = 2 * (size_t)rank + round % 2;
    size_t stride = segment->slot_header_nbytes + segment->slot_nbytes;
    return (mp_slot *)(segment->base + segment->slots_offset + index * stride);
}

char *mp_segment_data(const mp_segment *segment, int rank, uint64_t round) {
    return (char *)mp_segment_slot(segment, rank, round) + segment->slot_header_nbytes;
}

mp_channel *mp_segment_channel(const mp_segment *segment, int sender, int receiver) {
    size_t index = (size_t)sender * (size_t)segment->size + (size_t)receiver;
    size_t stride = sizeof(mp_channel) + segment->channel_nbytes;
    return (mp_channel *)(segment->base + segment->channels_offset + index * stride);
}

void mp_segment_notify(const mp_segment *segment, int rank) {
    mp_member *member = mp_segment_member(segment, rank);
    mp_bell_ring(&member->callers);
    mp_bell_ring(&member->background);
}

const char *mp_segment_departure(const mp_segment *segment, int rank) {
    mp_member *member = mp_segment_member(segment, rank);
    int pid = atomic_load(&member->pid);
    struct flock lock = life_lock(rank);
    /* A process cannot see its own locks, so ranks that are threads of this one count as alive. */
    bool unlocked = pid != 0 && pid != getpid() && fcntl(segment->fd, F_GETLK, &lock) == 0 &&
                    lock.l_type == F_UNLCK;
    if (atomic_load(&member->closed)) return "has left the group";
    return unlocked ? "has exited or was killed" : NULL;
}

void mp_segment_set_fault(const mp_segment *segment, const mp_error *cause) {
    header *shared = (header *)segment->base;
    int expected = NO_FAULT;
    if (!atomic_compare_exchange_strong(&shared->fault_state, &expected, FAULT_CLAIMED)) return;
    shared->fault = *cause;
    atomic_store(&shared->fault_state, FAULT_WRITTEN);
    for (int rank = 0; rank < segment->size; rank++)
        mp_segment_notify(segment, rank);
}

const mp_error *mp_segment_fault(const mp_segment *segment) {
    header *shared = (header *)segment->base;
    return atomic_load(&shared->fault_state) == FAULT_WRITTEN ? &shared->fault : NULL;
}
