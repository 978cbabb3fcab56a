/* Checkpoints as a chunk list: which box of which tensor lies where in which file.
 *
 * To save, each rank plans an mp_shard and describes it; one rank merges the descriptions into an
 * mp_catalog, proves it and encodes it as the index. To load, an mp_reader fills any box from a
 * decoded catalog. Nothing here communicates. docs/checkpoint-format.md specifies the bytes. */
#ifndef MP_CHECKPOINT_H
#define MP_CHECKPOINT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

enum {
    MP_MAX_DIMS = 32,
    MP_BLOCK_NBYTES = 1 << 16, /* What one checksum covers, and so the least that a read costs. */
};

/* A box is an array of these, one for each axis. */
typedef struct {
    int64_t start, stop;
} mp_range;

/* A whole tensor. C never looks inside an element, so the dtype is only a name and a size. */
typedef struct {
    const char *key, *dtype;
    int64_t itemsize;
    int ndim;
    const int64_t *shape;
} mp_tensor;

/* Bytes that grow as they are appended to. Start from {0}; the owner frees `data`. */
typedef struct {
    uint8_t *data;
    size_t nbytes, capacity;
    bool failed; /* An allocation failed; later appends do nothing. */
} mp_bytes;

/* ---- The chunk list ---- */

typedef struct mp_catalog mp_catalog;

/* An empty catalog, or NULL if memory ran out. */
mp_catalog *mp_catalog_new(void);

/* Accepts NULL. */
void mp_catalog_free(mp_catalog *catalog);

/* Adds the files, tensors and chunks of an index, or of one shard's description, trusting none of
 * its bytes. After a failure the catalog can only be freed. */
mp_status mp_catalog_decode(mp_catalog *catalog, const void *data, size_t nbytes, mp_error *err);

/* Appends the catalog to `out` as an index. */
mp_status mp_catalog_encode(const mp_catalog *catalog, mp_bytes *out, mp_error *err);

/* Fails, naming an element, unless every element lies in exactly one chunk. Linear in chunks. */
mp_status mp_catalog_prove(const mp_catalog *catalog, mp_error *err);

/* Records what mp_shard_write gave for each file, in the order that the files were added. */
mp_status mp_catalog_seal(mp_catalog *catalog, const uint32_t *head_checksums, size_t count,
                          mp_error *err);

/* Proves the catalog and readies it for readers. It must not change after; threads may share it. */
mp_status mp_catalog_arrange(mp_catalog *catalog, mp_error *err);

/* The tensors, in the order first added. Borrowed until the catalog changes; NULL if absent. */
const mp_tensor *mp_catalog_tensor(const mp_catalog *catalog, size_t position);
const mp_tensor *mp_catalog_find(const mp_catalog *catalog, const char *key);

/* ---- Writing one file ---- */

typedef struct mp_shard mp_shard;

/* An empty plan for the file `name`, or NULL if memory ran out. */
mp_shard *mp_shard_new(const char *name, int64_t block_nbytes);

/* Accepts NULL. */
void mp_shard_free(mp_shard *shard);

/* Adds a piece; pieces are numbered from 0 and lie in the file in that order. One that is empty or
 * not `stored` (a replica) takes no room, but still obliges some shard to cover its tensor. */
mp_status mp_shard_add(mp_shard *shard, const mp_tensor *tensor, const mp_range *box, bool stored,
                       mp_error *err);

/* Call once, after the last piece: fixes the layout and appends its description to `out`. */
mp_status mp_shard_finish(mp_shard *shard, mp_bytes *out, mp_error *err);

/* Lends the `nbytes` row-major bytes of a piece, until the next call or the end of the write. */
typedef mp_status (*mp_fetch)(void *context, size_t piece, size_t nbytes, const void **data);

/* Creates the file in `folder` and syncs it. A finished shard can be written any number of times.
 * One that stores nothing has no file, and gives a `head_checksum` of -1. */
mp_status mp_shard_write(const mp_shard *shard, const char *folder, mp_fetch fetch, void *context,
                         int64_t *head_checksum, mp_error *err);

/* ---- Reading ---- */

typedef struct mp_reader mp_reader; /* Caches files and a block: one for each thread. */

/* Borrows the arranged `catalog`. NULL if memory ran out. */
mp_reader *mp_reader_new(const mp_catalog *catalog, const char *folder);

/* Accepts NULL. */
void mp_reader_free(mp_reader *reader);

/* Closes the open files. The next read opens what it needs again. */
void mp_reader_close(mp_reader *reader);

/* Fills the `nbytes` at `out` with a box of `key`, row-major. Reads and verifies only the blocks
 * that the box touches, and the heads of their files. After a failure `out` is undefined. */
mp_status mp_reader_read(mp_reader *reader, const char *key, int ndim, const mp_range *box,
                         void *out, size_t nbytes, mp_error *err);

#endif
