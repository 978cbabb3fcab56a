/* A parallel loop whose threads last for one call, so that nothing is left for a fork to break. */
#ifndef MP_PARALLEL_H
#define MP_PARALLEL_H

#include <stdint.h>

typedef void (*mp_task)(void *context, int64_t index);

/* Runs task(context, i) once for each i in [0, count), on the caller's thread and up to
 * `threads` - 1 others. It cannot fail: without new threads the caller does all the work. */
void mp_parallel_for(int64_t count, int threads, mp_task task, void *context);

#endif
