/* Megatron's layout strings. The text is expanded into the offsets of its characters rather than
 * into more text, so that a fault found after expansion still points at what was typed. */
#include "topology/topology.h"

#include <stdlib.h>

typedef struct {
    const char *text;
    size_t length;
    size_t at;       /* The next character; after a failure, the one at fault. */
    size_t *offsets; /* Of the expansion's characters; room for MP_LONGEST_LAYOUT. */
    size_t count;
    mp_error *err;
} reader;

enum { END = -1 };

/* Commas mean nothing, wherever they stand. */
static int peek(reader *r) {
    while (r->at < r->length && r->text[r->at] == ',')
        r->at++;
    return r->at < r->length ? (unsigned char)r->text[r->at] : END;
}

static bool is_digit(int c) {
    return c >= '0' && c <= '9';
}

static mp_status fault(reader *r, size_t at, const char *reason) {
    r->at = at;
    return mp_fail(r->err, MP_INVALID, "%s", reason);
}

static mp_status too_long(reader *r, size_t at) {
    r->at = at;
    return mp_fail(r->err, MP_INVALID, "it expands past the limit of %d characters",
                   MP_LONGEST_LAYOUT);
}

/* Reads "*n", and repeats the expansion from `start` on so that it stands n times. */
static mp_status read_repeat(reader *r, size_t start) {
    r->at++;
    if (!is_digit(peek(r))) return fault(r, r->at, "a number must follow '*'");
    size_t number = r->at, width = r->count - start, times = 0;
    for (; is_digit(peek(r)); r->at++) {
        times = 10 * times + (size_t)(peek(r) - '0');
        if (times > (MP_LONGEST_LAYOUT - start) / width) return too_long(r, number);
    }
    for (; r->count < start + times * width; r->count++)
        r->offsets[r->count] = r->offsets[r->count - width];
    r->count = start + times * width;
    return MP_OK;
}

static mp_status read_entry(reader *r) {
    int c = peek(r);
    if (c == '(') return fault(r, r->at, "brackets cannot be nested");
    if (c == ')') return fault(r, r->at, "this ')' has no '(' before it");
    if (c == '*') return fault(r, r->at, "'*' must follow a character or a bracket to repeat");
    if (c != 'E' && c != 't' && c != 'm' && c != 'L' && c != '|')
        return fault(r, r->at,
                     "only E (embedding), t (decoder layer), m (multi-token prediction), L (loss), "
                     "'|' between stages, commas and repeats such as t*3 or (tt|)*2 are known");
    if (r->count == MP_LONGEST_LAYOUT) return too_long(r, r->at);
    r->offsets[r->count++] = r->at++;
    return peek(r) == '*' ? read_repeat(r, r->count - 1) : MP_OK;
}

static mp_status read_group(reader *r) {
    size_t opening = r->at++, start = r->count;
    while (peek(r) != ')') {
        if (peek(r) == END) return fault(r, opening, "this '(' is never closed");
        if (peek(r) == '(')
            return fault(r, r->at, "brackets cannot be nested, and an earlier '(' is still open");
        mp_status status = read_entry(r);
        if (status) return status;
    }
    if (r->count == start) return fault(r, opening, "these brackets hold nothing");
    r->at++;
    if (peek(r) != '*') return fault(r, r->at, "'*' and a number must follow ')'");
    return read_repeat(r, start);
}

static char entry(const reader *r, size_t i) {
    return r->text[r->offsets[i]];
}

static mp_status check_ends(reader *r) {
    if (!r->count || entry(r, 0) != 'E')
        return fault(r, r->count ? r->offsets[0] : 0,
                     "the first stage must begin with the embedding (E)");
    for (size_t i = 1; i < r->count; i++) {
        if (entry(r, i) == 'E')
            return fault(r, r->offsets[i], "the embedding (E) can stand only once");
        if (entry(r, i) == 'L' && i + 1 < r->count)
            return fault(r, r->offsets[i], "nothing can follow the loss (L)");
    }
    if (entry(r, r->count - 1) != 'L')
        return fault(r, r->length, "the last stage must end with the loss (L)");
    return MP_OK;
}

static mp_status count_layers(reader *r, mp_stage_layout *out) {
    int64_t stage = 0, mtp_stage = 0;
    out->layers[0] = out->mtp_layers = 0;
    for (size_t i = 0; i < r->count; i++) {
        char c = entry(r, i);
        if (c == '|' && stage + 1 == MP_MOST_STAGES) {
            r->at = r->offsets[i];
            return mp_fail(r->err, MP_INVALID, "it expands past the limit of %d stages",
                           MP_MOST_STAGES);
        }
        if (out->mtp_layers && (c == 't' || (c == 'm' && stage != mtp_stage)))
            return fault(r, r->offsets[i],
                         "multi-token prediction (m) must lie in one stage, after every decoder "
                         "layer (t)");
        if (c == '|') out->layers[++stage] = 0;
        if (c == 't') out->layers[stage]++;
        if (c == 'm' && !out->mtp_layers++) mtp_stage = stage;
    }
    out->stages = stage + 1;
    return MP_OK;
}

mp_status mp_stage_layout_read(const char *text, size_t length, mp_stage_layout *out, size_t *at,
                               mp_error *err) {
    size_t *offsets = calloc(MP_LONGEST_LAYOUT, sizeof *offsets);
    if (!offsets) return mp_fail(err, MP_NO_MEMORY, "No memory to expand a layout.");
    reader r = {.text = text, .length = length, .offsets = offsets, .err = err};
    mp_status status = MP_OK;
    while (!status && peek(&r) != END)
        status = peek(&r) == '(' ? read_group(&r) : read_entry(&r);
    if (!status) status = check_ends(&r);
    if (!status) status = count_layers(&r, out);
    *at = r.at;
    free(offsets);
    return status;
}
