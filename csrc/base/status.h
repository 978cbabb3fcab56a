/* How every C function reports failure: a status, and a message in the caller's buffer. */
#ifndef MP_STATUS_H
#define MP_STATUS_H

typedef enum {
    MP_OK = 0,
    MP_INVALID,   /* The caller's mistake; the message gives the rule. */
    MP_NO_MEMORY, /* An allocation failed. */
    MP_SYSTEM,    /* A system call failed. */
    MP_CORRUPT,   /* Stored or received data is not what it claims to be. */
    MP_REMOTE,    /* Another rank died, stalled or disagreed. */
    MP_ABORTED,   /* A callback asked to stop, and keeps its own reason. */
} mp_status;

typedef struct {
    char message[512];
} mp_error;

/* Writes a printf-style message into `err`, cut to fit. Accepts NULL. */
void mp_describe(mp_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For `return mp_fail(err, MP_INVALID, "...", ...)`. A macro, so that analysers see the status. */
#define mp_fail(err, status, ...) (mp_describe((err), __VA_ARGS__), (status))

#endif
