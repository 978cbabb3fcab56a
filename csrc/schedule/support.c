/* Allocation, long messages, and a list of ranks to look at again. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "schedule/internal.h"

void *mp_new_array(int64_t count, size_t item_nbytes) {
    return calloc((size_t)most(count, 1), item_nbytes);
}

void mp_append(mp_error *err, const char *format, ...) {
    if (!err) return;
    size_t used = strlen(err->message), room = sizeof err->message - used;
    va_list args;
    va_start(args, format);
    int wanted = vsnprintf(err->message + used, room, format, args);
    va_end(args);
    if (wanted >= (int)room) memcpy(err->message + sizeof err->message - sizeof "...", "...", 4);
}

bool mp_worklist_init(worklist *list, int64_t ranks) {
    *list = (worklist){mp_new_array(ranks, sizeof(int32_t)), mp_new_array(ranks, sizeof(bool)), 0};
    if (!list->ranks || !list->listed) return false;
    for (int64_t rank = ranks - 1; rank >= 0; rank--)
        worklist_add(list, rank);
    return true;
}

void mp_worklist_free(worklist *list) {
    free(list->ranks);
    free(list->listed);
}
