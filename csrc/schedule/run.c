/* The loop that runs a list of actions, whichever schedule it came from. */
#include "schedule/schedule.h"

#include <inttypes.h>

mp_status mp_actions_run(const mp_action *actions, int64_t count, mp_action_handler handler,
                         void *context, mp_error *err) {
    for (int64_t i = 0; i < count; i++)
        if (actions[i].kind < 0 || actions[i].kind >= MP_ACTION_KINDS)
            return mp_fail(err, MP_INVALID, "Action %" PRId64 " is of unknown kind %" PRId64 ".", i,
                           actions[i].kind);
    for (int64_t i = 0; i < count; i++)
        if (!handler(context, &actions[i]))
            return mp_fail(err, MP_ABORTED, "The handler stopped at action %" PRId64 ".", i);
    return MP_OK;
}
