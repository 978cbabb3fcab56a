/* The header that makes a shard a safetensors file. It is for other tools; we read the index. */
#include <stdio.h>
#include <string.h>

#include "checkpoint/internal.h"

/* NULL for a dtype that safetensors lacks, or gained too lately for installed readers. */
static const char *code_of(const char *dtype) {
    static const char *const CODES[][2] = {
        {"float32", "F32"},         {"bfloat16", "BF16"},
        {"float16", "F16"},         {"float64", "F64"},
        {"bool", "BOOL"},           {"uint8", "U8"},
        {"uint16", "U16"},          {"uint32", "U32"},
        {"uint64", "U64"},          {"int8", "I8"},
        {"int16", "I16"},           {"int32", "I32"},
        {"int64", "I64"},           {"float8_e4m3fn", "F8_E4M3"},
        {"float8_e5m2", "F8_E5M2"},
    };
    for (size_t i = 0; i < sizeof CODES / sizeof *CODES; i++)
        if (strcmp(dtype, CODES[i][0]) == 0) return CODES[i][1];
    return NULL;
}

static void put(mp_bytes *out, const char *text) {
    mp_bytes_append(out, text, strlen(text));
}

static void put_number(mp_bytes *out, const char *before, int64_t number) {
    char text[24];
    (void)snprintf(text, sizeof text, "%" PRId64, number);
    put(out, before);
    put(out, text);
}

static void put_escaped(mp_bytes *out, const char *text) {
    for (; *text; text++) {
        char escaped[8] = {*text};
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            (void)snprintf(escaped, sizeof escaped, "\\u%04x", (unsigned char)*text);
        put(out, escaped);
    }
}

/* Only a whole tensor goes by its bare key, so that no tool mistakes a part for it. A key that
 * could be taken for another name gets its slices too, which keeps the names distinct. */
static void put_name(mp_bytes *out, const mp_tensor *tensor, const mp_range *box) {
    bool bare = !strchr(tensor->key, '[') && strcmp(tensor->key, "__metadata__") != 0 &&
                strcmp(tensor->key, "__checksums__") != 0;
    for (int axis = 0; axis < tensor->ndim; axis++)
        bare = bare && box[axis].stop - box[axis].start == tensor->shape[axis];
    put_escaped(out, tensor->key);
    if (bare) return;
    put(out, "[");
    for (int axis = 0; axis < tensor->ndim; axis++) {
        put_number(out, axis ? "," : "", box[axis].start);
        put_number(out, ":", box[axis].stop);
    }
    put(out, "]");
}

void mp_header_begin(mp_bytes *out, int64_t checksums_nbytes) {
    (void)mp_bytes_grow(out, sizeof(uint64_t)); /* For the length. */
    put_number(out, "{\"__checksums__\":{\"dtype\":\"U8\",\"shape\":[", checksums_nbytes);
    put_number(out, "],\"data_offsets\":[0,", checksums_nbytes);
    put(out, "]}");
}

void mp_header_add(mp_bytes *out, const mp_tensor *tensor, const mp_range *box, int64_t offset) {
    const char *code = code_of(tensor->dtype);
    int64_t nbytes = mp_box_nbytes(tensor, box);
    put(out, ",\"");
    put_name(out, tensor, box);
    put(out, "\":{\"dtype\":\"");
    put(out, code ? code : "U8");
    put(out, "\",\"shape\":[");
    if (!code) put_number(out, "", nbytes);
    for (int axis = 0; code && axis < tensor->ndim; axis++)
        put_number(out, axis ? "," : "", box[axis].stop - box[axis].start);
    put_number(out, "],\"data_offsets\":[", offset);
    put_number(out, ",", offset + nbytes);
    put(out, "]}");
}

void mp_header_end(mp_bytes *out) {
    put(out, "}");
    mp_bytes_append(out, "       ", -out->nbytes % 8);
    uint64_t length = out->nbytes - sizeof length;
    if (!out->failed) memcpy(out->data, &length, sizeof length);
}
