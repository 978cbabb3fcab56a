/* From a group's name to its ranks. */
#include "topology/topology.h"

#include <inttypes.h>
#include <string.h>

#define BIT(axis) (1U << (unsigned)(axis))
#define DENSE_AXES (BIT(MP_TP) | BIT(MP_CP) | BIT(MP_DP) | BIT(MP_PP))
#define EXPERT_AXES (BIT(MP_ETP) | BIT(MP_EP) | BIT(MP_EDP) | BIT(MP_PP))

const char *mp_axis_name(mp_axis axis) {
    static const char *const NAMES[MP_AXIS_COUNT] = {
        [MP_TP] = "tp", [MP_CP] = "cp",   [MP_DP] = "dp",   [MP_PP] = "pp",
        [MP_EP] = "ep", [MP_ETP] = "etp", [MP_EDP] = "edp",
    };
    return NAMES[axis];
}

/* The bits of a name such as "tp-pp"; 0 if a part is no axis or comes twice. */
static unsigned parse_axes(const char *name) {
    unsigned axes = 0;
    for (;;) {
        size_t length = strcspn(name, "-");
        unsigned bit = 0;
        for (int axis = 0; axis < MP_AXIS_COUNT; axis++) {
            const char *known = mp_axis_name((mp_axis)axis);
            if (strlen(known) == length && memcmp(known, name, length) == 0) bit = BIT(axis);
        }
        if (!bit || (axes & bit)) return 0;
        axes |= bit;
        if (!name[length]) return axes;
        name += length + 1;
    }
}

static int64_t line_length(const mp_grid *grid, unsigned axes) {
    int64_t length = 1;
    for (int i = 0; i < MP_GRID_DIGITS; i++)
        if (axes & BIT(grid->digits[i].axis)) length *= grid->digits[i].radix;
    return length;
}

/* The number that the rank's digits on `axes` make. */
static int64_t position_in_line(const mp_grid *grid, unsigned axes, int64_t rank) {
    int64_t position = 0, weight = 1;
    for (int i = 0; i < MP_GRID_DIGITS; i++) {
        mp_digit digit = grid->digits[i];
        if (axes & BIT(digit.axis)) {
            position += rank % digit.radix * weight;
            weight *= digit.radix;
        }
        rank /= digit.radix;
    }
    return position;
}

/* The inverse: `rank` with its digits on `axes` replaced by those of `position`. */
static int64_t rank_in_line(const mp_grid *grid, unsigned axes, int64_t rank, int64_t position) {
    int64_t result = 0, weight = 1;
    for (int i = 0; i < MP_GRID_DIGITS; i++) {
        mp_digit digit = grid->digits[i];
        bool replaced = axes & BIT(digit.axis);
        result += (replaced ? position : rank) % digit.radix * weight;
        if (replaced) position /= digit.radix;
        rank /= digit.radix;
        weight *= digit.radix;
    }
    return result;
}

static mp_status check_rank(int64_t rank, int64_t world, mp_error *err) {
    if (rank >= 0 && rank < world) return MP_OK;
    return mp_fail(err, MP_INVALID,
                   "rank=%" PRId64 " must be from 0 to %" PRId64 ", as world_size=%" PRId64 ".",
                   rank, world - 1, world);
}

mp_status mp_topology_coordinates(const mp_topology *topology, int64_t rank,
                                  int64_t coordinates[MP_AXIS_COUNT], mp_error *err) {
    mp_status status = check_rank(rank, topology->sizes.world, err);
    if (status) return status;
    for (int axis = 0; axis < MP_AXIS_COUNT; axis++) {
        const mp_grid *grid = BIT(axis) & DENSE_AXES ? &topology->dense : &topology->expert;
        coordinates[axis] = position_in_line(grid, BIT(axis), rank);
    }
    return MP_OK;
}

static mp_family family_of(const mp_topology *topology, unsigned axes) {
    const mp_grid *grid = axes & ~DENSE_AXES ? &topology->expert : &topology->dense;
    int64_t world = topology->sizes.world, size = line_length(grid, axes);
    return (mp_family){*grid, axes, world, .size = size, .step = 1, .count = world / size};
}

static mp_family pipeline_ends(const mp_topology *topology) {
    mp_family family = family_of(topology, BIT(MP_PP));
    if (family.size > 2) {
        family.step = family.size - 1;
        family.size = 2;
    }
    return family;
}

static mp_family optimizer_instances(const mp_topology *topology, bool across) {
    mp_family family = family_of(topology, BIT(MP_DP) | BIT(MP_CP));
    int64_t instances = topology->sizes.optimizer_instances, run = family.size / instances;
    family.size = across ? instances : run;
    family.step = across ? run : 1;
    family.count = family.world / family.size;
    return family;
}

mp_status mp_topology_family(const mp_topology *topology, const char *name, mp_family *out,
                             mp_error *err) {
    unsigned axes = parse_axes(name);
    if (axes && (!(axes & ~DENSE_AXES) || !(axes & ~EXPERT_AXES)))
        *out = family_of(topology, axes);
    else if (strcmp(name, "embedding") == 0)
        *out = pipeline_ends(topology);
    else if (strcmp(name, "dp-intra") == 0)
        *out = optimizer_instances(topology, false);
    else if (strcmp(name, "dp-inter") == 0)
        *out = optimizer_instances(topology, true);
    else
        return mp_fail(err, MP_INVALID,
                       "There is no group '%.80s'. A name joins axes of one grid with hyphens "
                       "(tp, cp, dp, pp; or etp, ep, edp, pp), or is 'embedding', 'dp-intra' or "
                       "'dp-inter'.",
                       name);
    return MP_OK;
}

/* Where in its line the group of `rank` begins; -1 if the rank is in none. */
static int64_t first_position(const mp_family *family, int64_t rank) {
    int64_t position = position_in_line(&family->grid, family->axes, rank);
    int64_t first = position - position / family->step % family->size * family->step;
    int64_t last = first + (family->size - 1) * family->step;
    return last < line_length(&family->grid, family->axes) ? first : -1;
}

static void write_group(const mp_family *family, int64_t rank, int64_t first, int64_t *members) {
    for (int64_t i = 0; i < family->size; i++)
        members[i] = rank_in_line(&family->grid, family->axes, rank, first + i * family->step);
}

mp_status mp_family_group(const mp_family *family, int64_t rank, int64_t *members, int64_t *count,
                          mp_error *err) {
    mp_status status = check_rank(rank, family->world, err);
    if (status) return status;
    int64_t first = first_position(family, rank);
    *count = first < 0 ? 0 : family->size;
    if (*count) write_group(family, rank, first, members);
    return MP_OK;
}

void mp_family_groups(const mp_family *family, int64_t *members) {
    for (int64_t rank = 0; rank < family->world; rank++) {
        int64_t first = first_position(family, rank);
        if (first != position_in_line(&family->grid, family->axes, rank)) continue;
        write_group(family, rank, first, members);
        members += family->size;
    }
}
