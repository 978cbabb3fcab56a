/* The fast way to read blocks that are in the page cache: map them, then copy and checksum them in
 * one pass. It is only ever an attempt. If it gives up, pread does the work and names any fault.
 *
 * A mapping that the file cannot back kills the process with SIGBUS. So only local files are
 * mapped, under a lease, which holds up whoever would truncate them, and every page is faulted in
 * by a call that can return an error. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/system.h"
#include "checkpoint/stream.h"

enum {
    VIEW_NBYTES = 16 << 20,
    NEAR_NBYTES = 1 << 12, /* How far ahead each lane asks for its bytes. */
};

/* Where a block lies, counting from the first of its rows. */
typedef struct {
    int64_t from, to;
} place;

static place place_of(const mp_rows *rows, int64_t number) {
    int64_t per_row = rows->run / rows->block, within = number % per_row * rows->block;
    int64_t row = number / per_row;
    return (place){row * rows->from_stride + within, row * rows->to_stride + within};
}

/* Copies blocks `first` to `last`, inclusive. `data` is the first of them. */
static bool copy_blocks(const mp_rows *rows, const uint8_t *data, int64_t first, int64_t last) {
    int64_t origin = place_of(rows, first).from, block = rows->block;
    bool are_sound = true;
    for (int64_t number = first; number <= last && are_sound; number += MP_LANES) {
        mp_lane lanes[MP_LANES];
        uint32_t expected[MP_LANES], found[MP_LANES];
        for (int i = 0; i < MP_LANES; i++) {
            place here = place_of(rows, mp_min(number + i, last)); /* Spare lanes repeat one. */
            int64_t next = place_of(rows, mp_min(number + i + MP_LANES, last)).from;
            lanes[i] = (mp_lane){data + (here.from - origin), rows->to + here.to,
                                 block > NEAR_NBYTES ? NEAR_NBYTES : next - here.from};
            memcpy(&expected[i], rows->checksums + 4 * (here.from / block), sizeof *expected);
        }
        mp_crc32c_copy(lanes, (size_t)block, found);
        are_sound = memcmp(found, expected, sizeof found) == 0;
    }
    mp_copies_done();
    return are_sound;
}

/* Faults in the bytes from `start` to `stop` of a mapping, if they seem to be cached. From the
 * disk, pread's readahead is faster. */
static bool populate(uint8_t *view, int64_t start, int64_t stop) {
    int64_t page = sysconf(_SC_PAGESIZE), first = start / page * page;
    return mp_fault_in_cached(view + first, (size_t)(stop - first));
}

static bool read_view(int descriptor, const mp_rows *rows, int64_t first, int64_t last) {
    int64_t start = rows->offset + place_of(rows, first).from;
    int64_t stop = rows->offset + place_of(rows, last).from + rows->block;
    /* Whole huge pages, each of which can then be mapped at once. */
    int64_t origin = start - start % MP_HUGE_NBYTES;
    size_t nbytes = (size_t)(mp_block_count(stop - origin, MP_HUGE_NBYTES) * MP_HUGE_NBYTES);
    uint8_t *view = mmap(NULL, nbytes, PROT_READ, MAP_SHARED, descriptor, origin);
    if (view == MAP_FAILED) return false;
    bool is_read = populate(view, start - origin, stop - origin) &&
                   copy_blocks(rows, view + (start - origin), first, last);
    (void)munmap(view, nbytes);
    return is_read;
}

bool mp_mapped_read(int descriptor, const mp_rows *rows) {
    if (rows->block % MP_LINE_NBYTES != 0 || !mp_is_local(descriptor)) return false;
    int64_t count = rows->count * (rows->run / rows->block);
    int64_t step = mp_max(MP_LANES, VIEW_NBYTES / rows->block);
    bool is_read = true;
    for (int64_t first = 0; is_read && first < count; first += step) {
        if (!mp_lease_take(descriptor)) return false;
        is_read = read_view(descriptor, rows, first, mp_min(first + step, count) - 1);
        mp_lease_end(descriptor);
    }
    return is_read;
}
