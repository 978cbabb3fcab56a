/* Growing byte strings, which also serve as this folder's arrays. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/internal.h"

void *mp_bytes_grow(mp_bytes *bytes, size_t nbytes) {
    if (nbytes > SIZE_MAX / 4 - bytes->nbytes) bytes->failed = true;
    if (bytes->failed) return NULL;
    if (!bytes->data || bytes->nbytes + nbytes > bytes->capacity) {
        size_t capacity = 2 * bytes->nbytes + nbytes + 1;
        uint8_t *data = realloc(bytes->data, capacity);
        if (!data) {
            bytes->failed = true;
            return NULL;
        }
        bytes->data = data;
        bytes->capacity = capacity;
    }
    bytes->nbytes += nbytes;
    return bytes->data + bytes->nbytes - nbytes;
}

void mp_bytes_append(mp_bytes *bytes, const void *data, size_t nbytes) {
    void *end = nbytes ? mp_bytes_grow(bytes, nbytes) : NULL;
    if (end) memcpy(end, data, nbytes);
}

mp_tuple_text mp_tuple(int count, const int64_t *numbers) {
    mp_tuple_text out = {"("};
    size_t used = 1;
    for (int i = 0; i < count && used + 32 < sizeof out.text; i++)
        used += (size_t)snprintf(out.text + used, 32, "%s%" PRId64, i ? ", " : "", numbers[i]);
    (void)snprintf(out.text + used, 3, "%s", count == 1 ? ",)" : ")");
    return out;
}
