/* The order in which the bytes of a chunk are brought into a box: that of the file. */
#include "checkpoint/internal.h"

static int64_t length_of(mp_range range) {
    return range.stop - range.start;
}

static void add_loop(mp_walk *w, mp_loop added) {
    int at = w->nloops++;
    for (; at > 0 && w->loops[at - 1].from_stride > added.from_stride; at--)
        w->loops[at] = w->loops[at - 1];
    w->loops[at] = added;
}

void mp_walk_start(mp_walk *w, const mp_tensor *tensor, const mp_range *chunk,
                   const int64_t *strides, const mp_range *box, int64_t short_gap) {
    int64_t to_stride = tensor->itemsize;
    *w = (mp_walk){.run = to_stride};
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        mp_range overlap = {mp_max(chunk[axis].start, box[axis].start),
                            mp_min(chunk[axis].stop, box[axis].stop)};
        int64_t count = length_of(overlap), from_stride = strides[axis];
        w->from += (overlap.start - chunk[axis].start) * from_stride;
        w->to += (overlap.start - box[axis].start) * to_stride;
        if (w->run == from_stride && w->run == to_stride)
            w->run *= count;
        else if (count > 1)
            add_loop(w, (mp_loop){0, count, from_stride, to_stride});
        to_stride *= length_of(box[axis]);
    }
    for (w->span = w->run; w->nclose < w->nloops; w->nclose++) {
        const mp_loop *next = &w->loops[w->nclose];
        if (next->from_stride - w->span > short_gap) break;
        w->span += (next->count - 1) * next->from_stride;
    }
}

int mp_walk_advance(mp_walk *w, int first) {
    for (int i = first; i < w->nloops; i++) {
        mp_loop *each = &w->loops[i];
        int64_t steps = each->index + 1 < each->count ? 1 : -each->index;
        each->index += steps;
        w->from += steps * each->from_stride;
        w->to += steps * each->to_stride;
        if (steps > 0) return i;
    }
    return w->nloops;
}
