/* What the files of this folder share: the inside of a catalog, and small helpers. */
#ifndef MP_CHECKPOINT_INTERNAL_H
#define MP_CHECKPOINT_INTERNAL_H

#include <inttypes.h>

#include "checkpoint/checkpoint.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Checkpoints are little-endian, and are copied to and from memory as they are."
#endif

enum {
    MP_MAX_BLOCK_NBYTES = 1 << 26,
    MP_HUGE_NBYTES = 1 << 21, /* A huge page. */
    MP_IO_NBYTES = 1 << 19,   /* Moved by one system call: it is still in cache for its checksum. */
};

/* Below this, the sum of two sizes cannot overflow. */
#define MP_MAX_NBYTES ((int64_t)1 << 60)

/* The head of a file is all that precedes its chunks: the framing and the blocks' checksums.
 * Of a foreign file only the name is known, and its blocks are single bytes. */
typedef struct {
    char *name;
    int64_t nbytes, head_nbytes, block_nbytes, head_checksum;
    bool is_foreign;
} mp_file;

/* A non-empty box, stored row-major. The index holds this very record. The `offset` of a foreign
 * chunk is its number, under which its entry has its location. */
typedef struct {
    int64_t file, offset, checksums_offset;
    mp_range box[];
} mp_chunk;

typedef struct {
    mp_tensor tensor; /* Points into `storage`. */
    void *storage;
    mp_bytes chunks;
    mp_bytes locations; /* For each foreign chunk: its start, or -1, then its strides, in bytes. */
    mp_range *bounds;   /* The search tree, once arranged. */
} mp_entry;

struct mp_catalog {
    mp_bytes files, entries; /* Arrays of mp_file and of mp_entry. */
    size_t *slots, nslots;   /* A hash table from key to 1 + position; 0 is free. */
};

#define MP_TRY(call)                                                                               \
    do {                                                                                           \
        mp_status tried = (call);                                                                  \
        if (tried != MP_OK) return tried;                                                          \
    } while (0)

#define mp_out_of_memory(err) mp_fail((err), MP_NO_MEMORY, "out of memory")

static inline int64_t mp_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t mp_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

/* A bijection that scatters neighbouring numbers: the finaliser of SplitMix64. */
static inline uint64_t mp_scatter(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

static inline size_t mp_file_count(const mp_catalog *catalog) {
    return catalog->files.nbytes / sizeof(mp_file);
}

static inline mp_file *mp_file_at(const mp_catalog *catalog, size_t position) {
    return (mp_file *)catalog->files.data + position;
}

static inline size_t mp_entry_count(const mp_catalog *catalog) {
    return catalog->entries.nbytes / sizeof(mp_entry);
}

static inline mp_entry *mp_entry_at(const mp_catalog *catalog, size_t position) {
    return (mp_entry *)catalog->entries.data + position;
}

static inline size_t mp_chunk_size(const mp_entry *entry) {
    return sizeof(mp_chunk) + (size_t)entry->tensor.ndim * sizeof(mp_range);
}

static inline size_t mp_chunk_count(const mp_entry *entry) {
    return entry->chunks.nbytes / mp_chunk_size(entry);
}

static inline mp_chunk *mp_chunk_at(const mp_entry *entry, size_t position) {
    return (mp_chunk *)(entry->chunks.data + position * mp_chunk_size(entry));
}

static inline size_t mp_location_size(const mp_entry *entry) {
    return (1 + (size_t)entry->tensor.ndim) * sizeof(int64_t);
}

static inline int64_t *mp_location_at(const mp_entry *entry, int64_t number) {
    return (int64_t *)(entry->locations.data + (size_t)number * mp_location_size(entry));
}

static inline int64_t mp_block_count(int64_t nbytes, int64_t block_nbytes) {
    return (nbytes + block_nbytes - 1) / block_nbytes;
}

/* Stores the intersection of two boxes in `out`; false if it is empty. */
static inline bool mp_intersect(int ndim, const mp_range *a, const mp_range *b, mp_range *out) {
    for (int axis = 0; axis < ndim; axis++) {
        out[axis].start = mp_max(a[axis].start, b[axis].start);
        out[axis].stop = mp_min(a[axis].stop, b[axis].stop);
        if (out[axis].start >= out[axis].stop) return false;
    }
    return true;
}

/* ---- bytes.c ---- */

/* Lengthens `bytes` and returns the new, uninitialised end; NULL if memory ran out. */
void *mp_bytes_grow(mp_bytes *bytes, size_t nbytes);
void mp_bytes_append(mp_bytes *bytes, const void *data, size_t nbytes);

/* Numbers as Python shows a tuple, for messages; cut to fit. */
typedef struct {
    char text[128];
} mp_tuple_text;
mp_tuple_text mp_tuple(int count, const int64_t *numbers);

/* ---- records.c: the numbers, strings and tensors that indexes and holdings are made of ---- */

void mp_put_number(mp_bytes *out, int64_t number);
void mp_put_string(mp_bytes *out, const char *text);
void mp_put_tensor(mp_bytes *out, const mp_tensor *tensor);

/* Once `failed`, a cursor gives zeros and empty strings, so a record is checked only at its end. */
typedef struct {
    const char *at;
    size_t left;
    bool failed;
} mp_cursor;

const char *mp_take(mp_cursor *in, size_t nbytes); /* NULL if it failed. */
int64_t mp_take_number(mp_cursor *in, int64_t limit);
const char *mp_take_string(mp_cursor *in);

/* The result points into the input and into `shape`, which has room for MP_MAX_DIMS. */
mp_tensor mp_take_tensor(mp_cursor *in, int64_t *shape);

/* ---- catalog.c ---- */

/* Fails unless the file `name` of a folder lies inside that folder. */
mp_status mp_name_check(const char *name, mp_error *err);

/* Copies `file`, if its name stays inside the folder and its sizes agree. */
mp_status mp_catalog_add_file(mp_catalog *catalog, const mp_file *file, mp_error *err);

/* Finds or adds the entry for `tensor`, which must agree with any earlier one of its key.
 * `*entry` is valid until the next call. */
mp_status mp_catalog_declare(mp_catalog *catalog, const mp_tensor *tensor, mp_entry **entry,
                             mp_error *err);

/* NULL if absent. */
mp_entry *mp_catalog_entry(const mp_catalog *catalog, const char *key);

/* Finds the entry of `key`, and checks that `box` lies within it. */
mp_status mp_catalog_require(const mp_catalog *catalog, const char *key, int ndim,
                             const mp_range *box, const mp_entry **entry, mp_error *err);

/* Appends a chunk with the numbers of `chunk` and the box `box`. */
mp_status mp_entry_add(mp_entry *entry, const mp_chunk *chunk, const mp_range *box, mp_error *err);

/* Checks that `box` lies within a declared `tensor`; mp_box_nbytes then cannot overflow. */
mp_status mp_box_check(const mp_tensor *tensor, const mp_range *box, mp_error *err);
int64_t mp_box_nbytes(const mp_tensor *tensor, const mp_range *box);

/* ---- search.c ---- */

typedef mp_status (*mp_visit)(void *context, const mp_chunk *chunk, const mp_range *overlap);

/* Visits each chunk of an arranged entry that meets `box`, until a visit fails. */
mp_status mp_entry_search(const mp_entry *entry, const mp_range *box, mp_visit visit,
                          void *context);

/* ---- safetensors.c: offsets count from the end of the header, where the checksums lie ---- */

void mp_header_begin(mp_bytes *out, int64_t checksums_nbytes);
void mp_header_add(mp_bytes *out, const mp_tensor *tensor, const mp_range *box, int64_t offset);
void mp_header_end(mp_bytes *out);

/* ---- output.c ---- */

typedef struct {
    const char *name;
    int descriptor;
    int64_t flushed; /* The disk has been asked to write what came before this offset. */
    mp_bytes held;   /* Given to us, and still to be written */
    int64_t held_at; /* at this offset. */
    mp_error *err;
} mp_output;

mp_status mp_output_open(mp_output *out, const char *folder, const char *name, bool shared,
                         mp_error *err);
mp_status mp_output_write(mp_output *out, const void *data, int64_t nbytes, int64_t offset);

/* Closes the file, synced if `status` is MP_OK. Returns the first failure. */
mp_status mp_output_close(mp_output *out, mp_status status);

/* open(2) for the file `name` of `folder`. */
int mp_open_in(const char *folder, const char *name, int flags);

/* ---- walk.c ---- */

typedef struct {
    int64_t index, count, from_stride, to_stride;
} mp_loop;

/* The overlap of a chunk and a box, as runs of bytes that are contiguous in both. */
typedef struct {
    int64_t run, from, to;
    mp_loop loops[MP_MAX_DIMS]; /* The axes outside a run, in the file's order, inner first. */
    int nloops;
    int nclose;   /* So many of the loops leave only short gaps, */
    int64_t span; /* and together cover so many bytes of the chunk. */
} mp_walk;

/* Starts at the first run. The chunk has `strides`, in bytes; the box is row-major. */
void mp_walk_start(mp_walk *w, const mp_tensor *tensor, const mp_range *chunk,
                   const int64_t *strides, const mp_range *box, int64_t short_gap);

/* Steps the loops from `first` outwards. Returns the one that advanced, or `nloops` at the end. */
int mp_walk_advance(mp_walk *w, int first);

/* ---- mapped.c ---- */

/* `count` runs of whole blocks, the first at `offset` in a file; `from_stride` is whole blocks too.
 */
typedef struct {
    int64_t offset, block, run, count, from_stride, to_stride;
    uint8_t *to;
    const uint8_t *checksums; /* Of the blocks from `offset` on. */
} mp_rows;

/* Returns whether it has read and verified them all. If not, it may have changed any at `to`. */
bool mp_mapped_read(int descriptor, const mp_rows *rows);

/* ---- crc32c.c ---- */

uint32_t mp_crc32c(const void *data, size_t nbytes);
uint32_t mp_crc32c_portable(const void *data, size_t nbytes);

/* Stores the checksum of each block, the last perhaps short, at the unaligned address `out`. */
void mp_crc32c_blocks(const void *data, size_t nbytes, size_t block_nbytes, void *out);

enum { MP_LANES = 4, MP_LINE_NBYTES = 64 };

typedef struct {
    const uint8_t *from;
    uint8_t *to;
    int64_t ahead; /* How far beyond `from` this lane will read next. */
} mp_lane;

/* Copies MP_LANES blocks of `nbytes`, a multiple of MP_LINE_NBYTES, and stores their checksums.
 * Other threads and devices may read the copies only after mp_copies_done. */
void mp_crc32c_copy(const mp_lane *lanes, size_t nbytes, uint32_t *out);

#endif
