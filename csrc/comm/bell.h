/* Sleeping until another process has news, at no cost to it while nobody sleeps.
 *
 * The sleeper takes a ticket, arms the bell, looks for news once more, and sleeps on the ticket.
 * The other side publishes its news, then rings. Both use sequentially consistent operations, so
 * either the sleeper sees the news or the ringer sees the bell armed. */
#ifndef MP_BELL_H
#define MP_BELL_H

#include "base/system.h"

typedef struct {
    _Atomic uint32_t rings;
    _Atomic uint32_t armed;
} mp_bell;

static inline uint32_t mp_bell_ticket(mp_bell *bell) {
    return atomic_load(&bell->rings);
}

static inline void mp_bell_arm(mp_bell *bell) {
    atomic_store(&bell->armed, 1);
}

static inline void mp_bell_disarm(mp_bell *bell) {
    if (atomic_load(&bell->armed)) atomic_store(&bell->armed, 0);
}

/* Returns at once if the bell has rung since the ticket was taken, and may return early.
 * A NULL `limit` is none. */
static inline void mp_bell_sleep(mp_bell *bell, uint32_t ticket, const struct timespec *limit) {
    mp_sleep_while(&bell->rings, ticket, limit);
}

/* Wakes every sleeper, armed or not. */
static inline void mp_bell_wake(mp_bell *bell) {
    atomic_fetch_add(&bell->rings, 1);
    mp_wake_all(&bell->rings);
}

static inline void mp_bell_ring(mp_bell *bell) {
    if (atomic_load(&bell->armed) && atomic_exchange(&bell->armed, 0)) mp_bell_wake(bell);
}

#endif
