/* Checksums, the coverage proof, resharding, and indexes that lie, each against brute force. */
#include <string.h>
#include <unistd.h>

#include "checkpoint/stream.h"
#include "tests/c/check.h"

enum { NDIM = 3, SIDE = 7, VOLUME = SIDE * SIDE * SIDE, FILES = 70 };

static const int64_t SHAPE[NDIM] = {SIDE, SIDE, SIDE};
static const mp_tensor TENSOR = {"w", "uint16", 2, NDIM, SHAPE};
static const mp_range WHOLE[NDIM] = {{0, SIDE}, {0, SIDE}, {0, SIDE}};

static mp_error err;

static int64_t below(int64_t limit) {
    static uint64_t counter;
    return (int64_t)(mp_scatter(++counter) % (uint64_t)limit);
}

/* Each element's value is its position in the tensor. Returns how many the box has. */
static size_t elements_of(const mp_range *box, uint16_t *out) {
    size_t count = 0;
    for (int64_t i = box[0].start; i < box[0].stop; i++)
        for (int64_t j = box[1].start; j < box[1].stop; j++)
            for (int64_t k = box[2].start; k < box[2].stop; k++)
                out[count++] = (uint16_t)((i * SIDE + j) * SIDE + k);
    return count;
}

static void random_box(mp_range *box) {
    for (int axis = 0; axis < NDIM; axis++) {
        box[axis].start = below(SIDE);
        box[axis].stop = box[axis].start + 1 + below(SIDE - box[axis].start);
    }
}

typedef struct {
    mp_range boxes[VOLUME][NDIM];
    int64_t count;
} tiling;

static void random_tiling(tiling *out, int64_t cuts) {
    memcpy(out->boxes[0], WHOLE, sizeof WHOLE);
    for (out->count = 1; cuts > 0; cuts--) {
        mp_range *box = out->boxes[below(out->count)];
        int64_t axis = below(NDIM), length = box[axis].stop - box[axis].start;
        if (length < 2) continue;
        mp_range *rest = memcpy(out->boxes[out->count++], box, sizeof WHOLE);
        box[axis].stop = rest[axis].start = box[axis].start + 1 + below(length - 1);
    }
}

/* File f holds boxes f, f + FILES, ... */
typedef struct {
    const tiling *tiles;
    size_t file, piece;
    uint16_t staged[VOLUME];
} source;

static mp_status fetch(void *context, mp_part *part) {
    source *from = context;
    const mp_range *box = from->tiles->boxes[from->file + from->piece++ * FILES];
    *part = (mp_part){.data = from->staged, .nbytes = 2 * elements_of(box, from->staged)};
    return MP_OK;
}

/* Writes the shards of a tiling, over any earlier ones, and merges them. */
static mp_catalog *catalog_of(const tiling *tiles) {
    mp_catalog *catalog = mp_catalog_new();
    for (size_t file = 0; file < (size_t)mp_min(FILES, tiles->count); file++) {
        char name[32];
        (void)snprintf(name, sizeof name, "%zu", file);
        (void)unlink(name);
        mp_shard *shard = mp_shard_new(name, 1 + below(40));
        for (int64_t i = (int64_t)file; i < tiles->count; i += FILES)
            CHECK(mp_shard_add(shard, &TENSOR, tiles->boxes[i], &err) == MP_OK);
        source from = {.tiles = tiles, .file = file};
        mp_bytes part = {0};
        CHECK(mp_shard_write(shard, ".", fetch, &from, &part, &err) == MP_OK);
        CHECK(mp_catalog_decode(catalog, part.data, part.nbytes, &err) == MP_OK);
        free(part.data);
        mp_shard_free(shard);
    }
    return catalog;
}

static void test_checksums(void) {
    uint8_t data[600] = {0};
    CHECK(mp_crc32c(data, 32) == 0x8a9136aa); /* RFC 3720, B.4 */
    CHECK(mp_crc32c_portable("123456789", 9) == 0xe3069283);
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)below(256);
    for (int round = 0; round < 2000; round++) {
        const uint8_t *start = data + below(8);
        int64_t nbytes = below(590), block = 1 + below(100);
        uint32_t found[sizeof data];
        mp_crc32c_blocks(start, (size_t)nbytes, (size_t)block, found);
        for (int64_t at = 0; at < nbytes; at += block)
            CHECK(found[at / block] ==
                  mp_crc32c_portable(start + at, (size_t)mp_min(block, nbytes - at)));
    }
}

/* The first element that is not held exactly once, or VOLUME; `holders` counts for each. */
static int64_t first_fault(const tiling *tiles, int *holders) {
    uint16_t elements[VOLUME];
    for (int64_t i = 0; i < tiles->count; i++)
        for (size_t n = elements_of(tiles->boxes[i], elements); n > 0; n--)
            holders[elements[n - 1]]++;
    int64_t at = 0;
    while (at < VOLUME && holders[at] == 1)
        at++;
    return at;
}

static void test_coverage(void) {
    static tiling tiles;
    for (int round = 0; round < 900; round++) {
        random_tiling(&tiles, below(30));
        mp_range *victim = tiles.boxes[below(tiles.count)];
        if (round % 3 == 1) random_box(victim);
        if (round % 3 == 2) /* A shift keeps the total volume right. */
            victim[0] = (mp_range){0, victim[0].stop - victim[0].start};
        int holders[VOLUME] = {0};
        int64_t at = first_fault(&tiles, holders);
        mp_catalog *catalog = mp_catalog_new();
        CHECK(mp_catalog_list_file(catalog, "file", &err) == MP_OK);
        for (int64_t i = 0; i < tiles.count; i++)
            CHECK(mp_catalog_list(catalog, &TENSOR, tiles.boxes[i], 0, &err) == MP_OK);
        CHECK(mp_catalog_prove(catalog, &err) == (at == VOLUME ? MP_OK : MP_INVALID));
        if (at < VOLUME) {
            int64_t element[NDIM] = {at / SIDE / SIDE, at / SIDE % SIDE, at % SIDE};
            CHECK(strstr(err.message, mp_tuple(NDIM, element).text));
            CHECK(strstr(err.message, holders[at] ? "overlap" : "gap"));
        }
        mp_catalog_free(catalog);
    }
}

/* A read may fail, but one that succeeds must be right if `must_match`. */
static mp_status read_box(mp_reader *reader, const mp_range *box, bool must_match) {
    uint16_t expected[VOLUME];
    size_t nbytes = 2 * elements_of(box, expected);
    CHECK(nbytes > 0);
    void *found = calloc(nbytes, 1); /* Exact, for the sanitizer. */
    mp_status status = mp_reader_read(reader, "w", NDIM, box, found, nbytes, &err);
    CHECK(status != MP_OK || !must_match || memcmp(found, expected, nbytes) == 0);
    free(found);
    return status;
}

static void test_resharding(void) {
    static const int64_t CUTS[] = {0, 1, 2, 3, 5, 9, 40, 600};
    static tiling tiles;
    for (size_t round = 0; round < sizeof CUTS / sizeof *CUTS; round++) {
        random_tiling(&tiles, CUTS[round]);
        mp_catalog *catalog = catalog_of(&tiles);
        CHECK(mp_catalog_arrange(catalog, &err) == MP_OK);
        mp_reader *reader = mp_reader_new(catalog, ".");
        CHECK(read_box(reader, WHOLE, true) == MP_OK);
        for (int i = 0; i < 300; i++) {
            mp_range box[NDIM];
            random_box(box);
            CHECK(read_box(reader, box, true) == MP_OK);
        }
        mp_reader_free(reader);
        mp_catalog_free(catalog);
    }
    CHECK(tiles.count > FILES); /* So files held several chunks, and not all stayed open. */
}

static mp_status open_and_read(const uint8_t *index, size_t nbytes) {
    mp_catalog *catalog = mp_catalog_new();
    mp_status status = mp_catalog_decode(catalog, index, nbytes, &err);
    if (status == MP_OK) status = mp_catalog_arrange(catalog, &err);
    mp_reader *reader = status == MP_OK ? mp_reader_new(catalog, ".") : NULL;
    if (reader) status = read_box(reader, WHOLE, false);
    mp_reader_free(reader);
    mp_catalog_free(catalog);
    return status;
}

/* Opens the first `nbytes` of `body` under a correct checksum, so that the parser meets them. */
static mp_status open_resealed(const uint8_t *body, size_t nbytes) {
    uint8_t *index = malloc(nbytes + 8);
    CHECK(index);
    uint64_t checksum = mp_crc32c(body, nbytes);
    memcpy(index, body, nbytes);
    memcpy(index + nbytes, &checksum, 8);
    mp_status status = open_and_read(index, nbytes + 8);
    free(index);
    return status;
}

static void test_mutated_indexes(void) {
    static const int64_t WILD[] = {0, 1, -1, 33, INT32_MAX, MP_MAX_NBYTES, INT64_MAX, INT64_MIN};
    static tiling tiles;
    random_tiling(&tiles, 4);
    mp_catalog *catalog = catalog_of(&tiles);
    mp_bytes index = {0};
    CHECK(mp_catalog_encode(catalog, &index, &err) == MP_OK);
    size_t body = index.nbytes - 8;
    CHECK(open_resealed(index.data, body) == MP_OK);

    for (size_t at = 0; at < index.nbytes; at++) {
        uint8_t kept = index.data[at];
        CHECK(open_and_read(index.data, at) != MP_OK);
        CHECK(at >= body || open_resealed(index.data, at) != MP_OK);
        for (unsigned bit = 0; bit < 8; bit++) {
            index.data[at] = (uint8_t)(kept ^ (1U << bit));
            CHECK(open_and_read(index.data, index.nbytes) != MP_OK);
            (void)open_resealed(index.data, body);
        }
        index.data[at] = kept;
    }
    for (size_t at = 0; at < body; at++) {
        uint8_t kept[8];
        memcpy(kept, index.data + at, 8);
        for (size_t i = 0; i < sizeof WILD / sizeof *WILD; i++) {
            memcpy(index.data + at, &WILD[i], 8);
            (void)open_resealed(index.data, body);
        }
        memcpy(index.data + at, kept, 8);
    }
    free(index.data);
    mp_catalog_free(catalog);
}

static void test_copying_checksums(void) {
    enum { NBYTES = 3 * MP_LINE_NBYTES };
    static uint8_t from[MP_LANES][NBYTES + 1];
    static _Alignas(16) uint8_t to[MP_LANES][NBYTES + 16];
    mp_lane lanes[MP_LANES];
    uint32_t found[MP_LANES];
    for (int lane = 0; lane < MP_LANES; lane++) {
        for (int i = 0; i <= NBYTES; i++)
            from[lane][i] = (uint8_t)below(256);
        lanes[lane] = (mp_lane){from[lane] + 1, to[lane] + lane % 2, 0};
    }
    mp_crc32c_copy(lanes, NBYTES, found);
    mp_copies_done();
    for (int lane = 0; lane < MP_LANES; lane++) {
        CHECK(found[lane] == mp_crc32c_portable(lanes[lane].from, NBYTES));
        CHECK(memcmp(lanes[lane].to, lanes[lane].from, NBYTES) == 0);
    }
}

enum { JOBS = 50 };

typedef struct {
    size_t failing;
    int runs[JOBS];
} jobs;

static mp_status count_run(void *context, size_t number, mp_error *why) {
    jobs *all = context;
    all->runs[number]++;
    return number == all->failing ? mp_fail(why, MP_SYSTEM, "job failed") : MP_OK;
}

static void test_jobs(void) {
    for (size_t threads = 1; threads < 100; threads *= 3) {
        jobs fine = {.failing = JOBS}, broken = {.failing = 7};
        CHECK(mp_run_jobs(count_run, &fine, JOBS, threads, &err) == MP_OK);
        CHECK(mp_run_jobs(count_run, &broken, JOBS, threads, &err) == MP_SYSTEM);
        CHECK(strcmp(err.message, "job failed") == 0);
        for (size_t i = 0; i < JOBS; i++)
            CHECK(fine.runs[i] == 1 && (threads > 1 || broken.runs[i] == (i <= 7)));
    }
}

int main(void) {
    char folder[] = "/tmp/megapar-test-XXXXXX";
    CHECK(mkdtemp(folder) && chdir(folder) == 0);
    test_checksums();
    test_copying_checksums();
    test_coverage();
    test_jobs();
    test_resharding();
    test_mutated_indexes();
    for (int file = 0; file < FILES; file++) {
        char name[32];
        (void)snprintf(name, sizeof name, "%d", file);
        CHECK(unlink(name) == 0);
    }
    CHECK(rmdir(folder) == 0);
    return 0;
}
