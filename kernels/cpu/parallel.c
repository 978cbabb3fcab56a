#include "kernels/cpu/parallel.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

enum { MOST_HELPERS = 255 };

typedef struct {
    mp_task task;
    void *context;
    int64_t count;
    _Atomic int64_t next;
} queue;

/* Tasks are claimed one by one, so a thread that starts late or loses its core delays nobody. */
static void *drain(void *shared) {
    queue *q = shared;
    for (;;) {
        int64_t index = atomic_fetch_add_explicit(&q->next, 1, memory_order_relaxed);
        if (index >= q->count) return NULL;
        q->task(q->context, index);
    }
}

void mp_parallel_for(int64_t count, int threads, mp_task task, void *context) {
    queue q = {task, context, count, 0};
    pthread_t helpers[MOST_HELPERS];
    int started = 0;
    while (started + 1 < threads && started < MOST_HELPERS &&
           pthread_create(&helpers[started], NULL, drain, &q) == 0)
        started++;
    drain(&q);
    while (started)
        (void)pthread_join(helpers[--started], NULL);
}
