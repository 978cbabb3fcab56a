/* Any numbers as the place and strides of another format's chunk. What is read must be the bytes
 * that they point at. */
#include <string.h>

#include "checkpoint/internal.h"
#include "tests/c/check.h"

#define FOLDER "tests/fixtures/checkpoint_v1"
#define NAME "rank-00001.safetensors"

enum { NDIM = 3, MAX_NBYTES = 1 << 17 };

typedef struct {
    int64_t start, strides[NDIM];
    uint16_t shape[NDIM], first[NDIM], count[NDIM];
    uint8_t itemsize;
} input;

static void check_bytes(const input *in, const mp_range *box, const uint8_t *found) {
    static uint8_t file[MAX_NBYTES];
    static size_t nbytes;
    if (!nbytes) {
        FILE *stream = fopen(FOLDER "/" NAME, "rb");
        CHECK(stream);
        nbytes = fread(file, 1, sizeof file, stream);
        CHECK(fclose(stream) == 0);
    }
    for (int64_t i = box[0].start; i < box[0].stop; i++)
        for (int64_t j = box[1].start; j < box[1].stop; j++)
            for (int64_t k = box[2].start; k < box[2].stop; k++, found += in->itemsize) {
                int64_t element = i * in->strides[0] + j * in->strides[1] + k * in->strides[2];
                size_t at = (size_t)(in->start + element * in->itemsize);
                CHECK(at + in->itemsize <= nbytes && memcmp(found, file + at, in->itemsize) == 0);
            }
}

static void read_box(const mp_catalog *catalog, const mp_tensor *tensor, const input *in) {
    mp_error err;
    mp_range box[NDIM];
    for (int axis = 0; axis < NDIM; axis++)
        box[axis] = (mp_range){in->first[axis], in->first[axis] + in->count[axis]};
    if (mp_box_check(tensor, box, &err) != MP_OK) return;
    size_t nbytes = (size_t)mp_box_nbytes(tensor, box);
    if (nbytes == 0 || nbytes > MAX_NBYTES) return;
    uint8_t *found = calloc(nbytes, 1); /* Exact, for the sanitizer. */
    mp_reader *reader = mp_reader_new(catalog, FOLDER);
    if (mp_reader_read(reader, "w", NDIM, box, found, nbytes, &err) == MP_OK)
        check_bytes(in, box, found);
    mp_reader_free(reader);
    free(found);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes) {
    input in = {0};
    memcpy(&in, data, nbytes < sizeof in ? nbytes : sizeof in);
    int64_t shape[NDIM] = {in.shape[0], in.shape[1], in.shape[2]};
    mp_range whole[NDIM] = {{0, shape[0]}, {0, shape[1]}, {0, shape[2]}};
    mp_tensor tensor = {"w", "any", in.itemsize, NDIM, shape};
    mp_error err;
    mp_catalog *catalog = mp_catalog_new();
    CHECK(mp_catalog_list_file(catalog, NAME, &err) == MP_OK);
    if (mp_catalog_list(catalog, &tensor, whole, 0, &err) == MP_OK) {
        CHECK(mp_catalog_arrange(catalog, &err) == MP_OK);
        (void)mp_catalog_locate(catalog, "w", 0, in.start, NDIM, in.strides, &err);
        read_box(catalog, &tensor, &in);
    }
    mp_catalog_free(catalog);
    return 0;
}
