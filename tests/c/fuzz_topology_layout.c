/* Any bytes as a layout string. A refusal points into the text. What is accepted says the same when
 * it is spelled out, and can be dealt to ranks. */
#include <string.h>

#include "tests/c/check.h"
#include "topology/topology.h"

static mp_stage_layout new_layout(void) {
    mp_stage_layout layout = {.layers = malloc(MP_MOST_STAGES * sizeof(int64_t))};
    CHECK(layout.layers);
    return layout;
}

static size_t append(char *text, size_t length, char letter, int64_t times) {
    CHECK(times >= 0 && length + (size_t)times <= MP_LONGEST_LAYOUT);
    memset(text + length, letter, (size_t)times);
    return length + (size_t)times;
}

static void read_spelled_out(const mp_stage_layout *layout) {
    char *text = malloc(MP_LONGEST_LAYOUT);
    CHECK(text);
    size_t length = 0, at;
    for (int64_t stage = 0; stage < layout->stages; stage++) {
        length = append(text, length, stage ? '|' : 'E', 1);
        length = append(text, length, 't', layout->layers[stage]);
    }
    length = append(text, length, 'm', layout->mtp_layers);
    length = append(text, length, 'L', 1);
    mp_stage_layout again = new_layout();
    mp_error err;
    CHECK(mp_stage_layout_read(text, length, &again, &at, &err) == MP_OK);
    CHECK(again.stages == layout->stages && again.mtp_layers == layout->mtp_layers);
    CHECK(!memcmp(again.layers, layout->layers, (size_t)again.stages * sizeof(int64_t)));
    free(again.layers);
    free(text);
}

static void deal(const mp_stage_layout *layout) {
    mp_layer_stack stack = {0};
    for (int64_t stage = 0; stage < layout->stages; stage++)
        stack.layers += layout->layers[stage];
    mp_dealing dealing = {.ranks = layout->stages, .layout = layout};
    int64_t *bounds = malloc((MP_MOST_STAGES + 1) * sizeof *bounds);
    CHECK(bounds);
    mp_error err;
    if (mp_deal_layers(&dealing, &stack, bounds, &err) == MP_OK)
        for (int64_t stage = 0; stage < layout->stages; stage++)
            CHECK(bounds[stage + 1] - bounds[stage] == layout->layers[stage]);
    free(bounds);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t nbytes) {
    mp_stage_layout layout = new_layout();
    size_t at = 0;
    mp_error err;
    if (mp_stage_layout_read((const char *)bytes, nbytes, &layout, &at, &err) == MP_OK) {
        CHECK(layout.stages >= 1 && layout.stages <= MP_MOST_STAGES);
        read_spelled_out(&layout);
        deal(&layout);
    } else {
        CHECK(at <= nbytes && err.message[0]);
    }
    free(layout.layers);
    return 0;
}
