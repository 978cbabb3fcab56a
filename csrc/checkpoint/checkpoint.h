/* Checkpoints as a chunk list: which box of which tensor lies where in which file.
 *
 * To save, an mp_plan proves what the ranks hold and says who writes what; each rank writes its
 * mp_shards; one rank merges their descriptions into an mp_catalog and encodes that as the index.
 * To load, an mp_reader fills any box from a catalog, which is decoded from an index or listed by
 * another format. Nothing here communicates. docs/checkpoint-format.md specifies the bytes. */
#ifndef MP_CHECKPOINT_H
#define MP_CHECKPOINT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/status.h"

enum { MP_MAX_DIMS = 32 };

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

/* Proves the catalog and readies it for readers. Nothing may be added after. */
mp_status mp_catalog_arrange(mp_catalog *catalog, mp_error *err);

/* The tensors, in the order first added. Borrowed until the catalog changes; NULL if absent. */
const mp_tensor *mp_catalog_tensor(const mp_catalog *catalog, size_t position);

/* A chunk as a catalog shows it. Borrowed. `number` counts from 0 the foreign chunks of its tensor,
 * in the order listed. */
typedef struct {
    const mp_range *box;
    int64_t number;
} mp_found;

/* Appends an mp_found to `out` for each chunk of an arranged catalog that meets a box of `key`. */
mp_status mp_catalog_search(const mp_catalog *catalog, const char *key, int ndim,
                            const mp_range *box, mp_bytes *out, mp_error *err);

/* ---- Foreign chunks: another format's, which have no checksums here and may be strided ---- */

/* Adds a file, if its name stays inside the folder. Files are numbered from 0. */
mp_status mp_catalog_list_file(mp_catalog *catalog, const char *name, mp_error *err);

/* Adds a tensor, and unless `box` is NULL a chunk of it, in a listed file. */
mp_status mp_catalog_list(mp_catalog *catalog, const mp_tensor *tensor, const mp_range *box,
                          int64_t file, mp_error *err);

/* Says where in its file a listed chunk lies, which must be known only before it is first read.
 * `strides` count elements. */
mp_status mp_catalog_locate(mp_catalog *catalog, const char *key, int64_t number, int64_t start,
                            int ndim, const int64_t *strides, mp_error *err);

/* ---- Who writes and reads what ---- */

typedef enum {
    MP_MAIN,      /* Must be written or read, by this rank or by one with a copy. */
    MP_REPLICA,   /* A copy, which may stand in for an equal box that is MP_MAIN. */
    MP_BYSTANDER, /* Only obliges some rank to cover its tensor. */
} mp_role;

/* Appends one piece to the list of what a rank holds. Check `holdings->failed` at the end. */
void mp_holdings_add(mp_bytes *holdings, const mp_tensor *tensor, const mp_range *box,
                     mp_role role);

typedef struct mp_plan mp_plan;

/* What a plan decides for a piece. Pieces are numbered from 0 through all ranks, in order. */
typedef struct {
    int64_t rank, nbytes;
    int64_t doer; /* The piece whose rank does the I/O for this one, perhaps itself; or -1. */
} mp_task;

/* An empty plan, or NULL if memory ran out. With `must_tile`, as for a save, the MP_MAIN pieces
 * must hold each element exactly once. */
mp_plan *mp_plan_new(bool must_tile);

/* Accepts NULL. */
void mp_plan_free(mp_plan *plan);

/* Adds the holdings of the next rank, trusting none of their bytes. Ranks of the same `team` share
 * the work for equal boxes. After a failure the plan can only be freed. */
mp_status mp_plan_add_rank(mp_plan *plan, int64_t team, const void *holdings, size_t nbytes,
                           mp_error *err);

/* Call once. Gives one task for each piece; they are borrowed until the plan is freed. */
mp_status mp_plan_finish(mp_plan *plan, const mp_task **tasks, size_t *count, mp_error *err);

/* ---- Writing ---- */

/* Some bytes of a file. They follow the part before, unless `seek` is not negative. */
typedef struct {
    const void *data;
    size_t nbytes;
    int64_t seek;
    bool is_end; /* There are no more parts, and this is none. */
} mp_part;

/* Lends the next part, until the next call or the end of the write. */
typedef mp_status (*mp_next)(void *context, mp_part *part);

/* Creates the file `name` in `folder` and syncs it. If `shared`, it may exist, and keeps the bytes
 * that no part covers. */
mp_status mp_file_write(const char *folder, const char *name, bool shared, mp_next next,
                        void *context, mp_error *err);

typedef struct mp_shard mp_shard; /* A file of the native format. */

/* An empty file `name`, or NULL if memory ran out. `block_nbytes` is what one checksum covers, and
 * so the least that a read costs. */
mp_shard *mp_shard_new(const char *name, int64_t block_nbytes);

/* Accepts NULL. */
void mp_shard_free(mp_shard *shard);

/* Adds a tensor, and unless `box` is NULL or empty a piece of it. Pieces lie in the order added. */
mp_status mp_shard_add(mp_shard *shard, const mp_tensor *tensor, const mp_range *box,
                       mp_error *err);

/* Call once. Creates the file in `folder`, unless it has no pieces, and syncs it. Each part is one
 * piece, row-major. Appends the shard's description, a small index, to `description`. */
mp_status mp_shard_write(mp_shard *shard, const char *folder, mp_next next, void *context,
                         mp_bytes *description, mp_error *err);

typedef mp_status (*mp_job)(void *context, size_t number, mp_error *err);

/* Runs jobs 0 to `count` - 1 on up to `threads` threads, this one among them. None is started after
 * one has failed; the first failure is returned once all that run have ended. */
mp_status mp_run_jobs(mp_job job, void *context, size_t count, size_t threads, mp_error *err);

/* memcpy, on up to `threads` threads, for bytes that this processor will not read again soon. */
void mp_copy(void *to, const void *from, size_t nbytes, size_t threads);

/* ---- Reading ---- */

typedef struct mp_reader mp_reader; /* Caches files and some blocks: one for each thread. */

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
