/* Any bytes as an index of the version 1 fixture's files: open it, and read what it offers. */
#include <string.h>

#include "checkpoint/internal.h"
#include "tests/c/check.h"

enum { MAX_NBYTES = 1 << 17 };

/* Reads the last `side` elements along each axis. */
static void read_corner(mp_reader *reader, const mp_tensor *tensor, int64_t side) {
    mp_range box[MP_MAX_DIMS];
    for (int axis = 0; axis < tensor->ndim; axis++)
        box[axis] = (mp_range){mp_max(0, tensor->shape[axis] - side), tensor->shape[axis]};
    size_t nbytes = (size_t)mp_box_nbytes(tensor, box);
    if (nbytes == 0 || nbytes > MAX_NBYTES) return;
    void *out = malloc(nbytes); /* Exact, for the sanitizer. */
    mp_error err;
    (void)mp_reader_read(reader, tensor->key, tensor->ndim, box, out, nbytes, &err);
    free(out);
}

static void open_and_read(const uint8_t *index, size_t nbytes) {
    mp_error err;
    mp_bytes again = {0};
    mp_catalog *catalog = mp_catalog_new(), *copy = mp_catalog_new();
    if (mp_catalog_decode(catalog, index, nbytes, &err) == MP_OK &&
        mp_catalog_arrange(catalog, &err) == MP_OK) {
        CHECK(mp_catalog_encode(catalog, &again, &err) == MP_OK);
        CHECK(mp_catalog_decode(copy, again.data, again.nbytes, &err) == MP_OK);
        mp_reader *reader = mp_reader_new(catalog, "tests/fixtures/checkpoint_v1");
        for (size_t i = 0; i < mp_entry_count(catalog); i++) {
            read_corner(reader, mp_catalog_tensor(catalog, i), 2);
            read_corner(reader, mp_catalog_tensor(catalog, i), MAX_NBYTES);
        }
        mp_reader_free(reader);
    }
    free(again.data);
    mp_catalog_free(catalog);
    mp_catalog_free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes) {
    open_and_read(data, nbytes);
    /* And under a correct checksum, so that the parser meets the bytes. */
    uint64_t checksum = mp_crc32c(data, nbytes);
    uint8_t *index = malloc(nbytes + sizeof checksum);
    CHECK(index);
    memcpy(index, data, nbytes);
    memcpy(index + nbytes, &checksum, sizeof checksum);
    open_and_read(index, nbytes + sizeof checksum);
    free(index);
    return 0;
}
