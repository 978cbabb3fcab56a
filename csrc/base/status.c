#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

void mp_describe(mp_error *err, const char *format, ...) {
    if (!err) return;
    va_list args;
    va_start(args, format);
    (void)vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}
