/* Which rank writes, or reads, each box that several hold.
 *
 * Equal boxes within a team make one item. Items with the fewest holders go first, then the
 * largest, each to the holder that has the fewest bytes so far (Graham, "Bounds on multiprocessing
 * timing anomalies", 1969). The same holdings always give the same plan. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/internal.h"

enum { NONE = -1 };

/* What is known of a piece besides its mp_task, which has the same number. */
typedef struct {
    uint64_t hash;
    int64_t entry, team;
    int64_t box;  /* Its place in `boxes`. */
    int64_t next; /* The next piece of its item, or NONE. */
    mp_role role;
} piece;

typedef struct {
    int64_t holders, nbytes, first, last;
    bool is_needed;
} item;

struct mp_plan {
    bool must_tile;
    mp_catalog *catalog; /* A rank stands as a file, so that the proof can blame it. */
    mp_bytes tasks, pieces, boxes, items;
};

void mp_holdings_add(mp_bytes *holdings, const mp_tensor *tensor, const mp_range *box,
                     mp_role role) {
    mp_put_tensor(holdings, tensor);
    mp_bytes_append(holdings, box, (size_t)tensor->ndim * sizeof *box);
    mp_put_number(holdings, role);
}

mp_plan *mp_plan_new(bool must_tile) {
    mp_plan *plan = calloc(1, sizeof *plan);
    if (!plan) return NULL;
    *plan = (mp_plan){.must_tile = must_tile, .catalog = mp_catalog_new()};
    if (plan->catalog && mp_bytes_grow(&plan->boxes, 0)) return plan;
    mp_plan_free(plan);
    return NULL;
}

void mp_plan_free(mp_plan *plan) {
    if (!plan) return;
    mp_catalog_free(plan->catalog);
    free(plan->tasks.data);
    free(plan->pieces.data);
    free(plan->boxes.data);
    free(plan->items.data);
    free(plan);
}

/* ---- Holdings ---- */

static uint64_t hash_of(const piece *each, int ndim, const mp_range *box) {
    uint64_t hash = mp_scatter(mp_scatter((uint64_t)each->entry) + (uint64_t)each->team);
    for (int axis = 0; axis < ndim; axis++)
        hash = mp_scatter(mp_scatter(hash + (uint64_t)box[axis].start) + (uint64_t)box[axis].stop);
    return hash;
}

static mp_status take_piece(mp_cursor *in, mp_plan *plan, int64_t team, mp_error *err) {
    int64_t shape[MP_MAX_DIMS];
    mp_range box[MP_MAX_DIMS] = {{0}};
    mp_tensor tensor = mp_take_tensor(in, shape);
    for (int axis = 0; axis < tensor.ndim; axis++) {
        box[axis].start = mp_take_number(in, MP_MAX_NBYTES);
        box[axis].stop = mp_take_number(in, MP_MAX_NBYTES);
    }
    piece each = {.team = team, .box = (int64_t)plan->boxes.nbytes, .next = NONE};
    each.role = (mp_role)mp_take_number(in, MP_BYSTANDER);
    if (in->failed) return mp_fail(err, MP_CORRUPT, "a rank's list of pieces is malformed");

    mp_entry *entry = NULL;
    MP_TRY(mp_catalog_declare(plan->catalog, &tensor, &entry, err));
    MP_TRY(mp_box_check(&tensor, box, err));
    mp_task task = {(int64_t)mp_file_count(plan->catalog) - 1, mp_box_nbytes(&tensor, box), NONE};
    if (task.nbytes == 0) each.role = MP_BYSTANDER;
    if (plan->must_tile && each.role == MP_MAIN)
        MP_TRY(mp_entry_add(entry, &(mp_chunk){.file = task.rank}, box, err));
    each.entry = entry - mp_entry_at(plan->catalog, 0);
    each.hash = hash_of(&each, tensor.ndim, box);
    mp_bytes_append(&plan->boxes, box, (size_t)tensor.ndim * sizeof *box);
    mp_bytes_append(&plan->pieces, &each, sizeof each);
    mp_bytes_append(&plan->tasks, &task, sizeof task);
    bool failed = plan->boxes.failed || plan->pieces.failed || plan->tasks.failed;
    return failed ? mp_out_of_memory(err) : MP_OK;
}

mp_status mp_plan_add_rank(mp_plan *plan, int64_t team, const void *holdings, size_t nbytes,
                           mp_error *err) {
    char name[32];
    (void)snprintf(name, sizeof name, "rank %zu", mp_file_count(plan->catalog));
    MP_TRY(mp_catalog_list_file(plan->catalog, name, err));
    for (mp_cursor in = {holdings, nbytes, false}; in.left > 0;)
        MP_TRY(take_piece(&in, plan, team, err));
    return MP_OK;
}

/* ---- Items ---- */

static piece *piece_at(const mp_plan *plan, int64_t number) {
    return (piece *)plan->pieces.data + number;
}

static mp_task *task_at(const mp_plan *plan, int64_t number) {
    return (mp_task *)plan->tasks.data + number;
}

static item *item_at(const mp_plan *plan, size_t number) {
    return (item *)plan->items.data + number;
}

static bool are_equal(const mp_plan *plan, const piece *a, const piece *b) {
    if (a->hash != b->hash || a->entry != b->entry || a->team != b->team) return false;
    size_t ndim = (size_t)mp_entry_at(plan->catalog, (size_t)a->entry)->tensor.ndim;
    return !memcmp(plan->boxes.data + a->box, plan->boxes.data + b->box, ndim * sizeof(mp_range));
}

/* A hash table from a piece to 1 + the number of its item; 0 is free. */
typedef struct {
    uint32_t tag, item;
} slot;

static slot *slot_of(const mp_plan *plan, slot *slots, size_t mask, const piece *each) {
    uint32_t tag = (uint32_t)(each->hash >> 32);
    for (size_t probe = each->hash;; probe++) {
        slot *at = &slots[probe & mask];
        if (!at->item) at->tag = tag;
        if (!at->item || (at->tag == tag &&
                          are_equal(plan, each, piece_at(plan, item_at(plan, at->item - 1)->last))))
            return at;
    }
}

static bool join_item(mp_plan *plan, slot *at, int64_t number) {
    if (at->item) {
        piece_at(plan, item_at(plan, at->item - 1)->last)->next = number;
    } else {
        item added = {.nbytes = task_at(plan, number)->nbytes, .first = number};
        mp_bytes_append(&plan->items, &added, sizeof added);
        if (plan->items.failed) return false;
        at->item = (uint32_t)(plan->items.nbytes / sizeof added);
    }
    item *joined = item_at(plan, at->item - 1);
    joined->last = number;
    joined->holders++;
    joined->is_needed |= piece_at(plan, number)->role == MP_MAIN;
    return true;
}

static mp_status find_items(mp_plan *plan, int64_t count, mp_error *err) {
    enum { AHEAD = 16 }; /* The table outgrows the caches, and its slots are met at random. */
    size_t nslots = 2;
    while (nslots < 2 * (size_t)count)
        nslots *= 2;
    slot *slots = count < UINT32_MAX ? calloc(nslots, sizeof *slots) : NULL;
    bool has_room = slots != NULL;
    for (int64_t i = 0; has_room && i < count; i++) {
        if (i + AHEAD < count)
            __builtin_prefetch(&slots[piece_at(plan, i + AHEAD)->hash & (nslots - 1)]);
        if (piece_at(plan, i)->role != MP_BYSTANDER)
            has_room = join_item(plan, slot_of(plan, slots, nslots - 1, piece_at(plan, i)), i);
    }
    free(slots);
    return has_room ? MP_OK : mp_out_of_memory(err);
}

/* ---- Sharing ---- */

static int in_turn(const void *left, const void *right) {
    const item *a = left, *b = right;
    if (a->holders != b->holders) return a->holders < b->holders ? -1 : 1;
    if (a->nbytes != b->nbytes) return a->nbytes > b->nbytes ? -1 : 1;
    return (a->first > b->first) - (a->first < b->first);
}

static void assign(const mp_plan *plan, const item *each, uint64_t *loads) {
    int64_t doer = each->first;
    for (int64_t i = each->first; i != NONE; i = piece_at(plan, i)->next)
        if (loads[task_at(plan, i)->rank] < loads[task_at(plan, doer)->rank]) doer = i;
    for (int64_t i = each->first; i != NONE; i = piece_at(plan, i)->next)
        task_at(plan, i)->doer = doer;
    loads[task_at(plan, doer)->rank] += (uint64_t)each->nbytes;
}

static mp_status share_out(const mp_plan *plan, mp_error *err) {
    uint64_t *loads = calloc(mp_file_count(plan->catalog) + 1, sizeof *loads);
    if (!loads) return mp_out_of_memory(err);
    /* Most items have one holder, and their order does not matter. */
    size_t shared = 0;
    for (size_t i = 0; i < plan->items.nbytes / sizeof(item); i++) {
        const item *each = item_at(plan, i);
        if (each->is_needed && each->holders == 1) assign(plan, each, loads);
        if (each->is_needed && each->holders > 1) *item_at(plan, shared++) = *each;
    }
    if (shared) qsort(plan->items.data, shared, sizeof(item), in_turn);
    for (size_t i = 0; i < shared; i++)
        assign(plan, item_at(plan, i), loads);
    free(loads);
    return MP_OK;
}

mp_status mp_plan_finish(mp_plan *plan, const mp_task **tasks, size_t *count, mp_error *err) {
    *tasks = (const mp_task *)plan->tasks.data;
    *count = plan->tasks.nbytes / sizeof(mp_task);
    if (plan->must_tile) MP_TRY(mp_catalog_prove(plan->catalog, err));
    MP_TRY(find_items(plan, (int64_t)*count, err));
    return share_out(plan, err);
}
