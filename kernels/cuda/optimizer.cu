/* The optimizer's two passes. Segments are cut into tiles, and a block finds its tile's segment in
 * a table that travels among the kernel's parameters, so nothing is copied to the device first. */
#include <type_traits>

#include "kernels/cuda/device.cuh"

namespace {

constexpr int THREADS = 256, PACK = 4;
constexpr int STEP_TILE = THREADS * PACK;
/* The measure reads one buffer where the step reads four, so it keeps more loads in flight. */
constexpr int MEASURE_PACKS = 4, MEASURE_TILE = STEP_TILE * MEASURE_PACKS;

template <int CAPACITY> struct Table {
    mp_step_segment segments[CAPACITY];
    int64_t first_tiles[CAPACITY];
    int64_t tiles;
    int count;

    bool is_full() const {
        return count == CAPACITY;
    }

    void add(mp_step_segment segment, const mp_buffer *grad, int tile) {
        Run<float> run = run_of<float>(grad->data, segment.flat, segment.count);
        segments[count] = segment;
        first_tiles[count++] = tiles;
        tiles += segment.count ? ceiling(segment.count - run.first_pack<PACK>(), tile) : 0;
    }

    __device__ int segment_of(int64_t tile) const {
        int low = 0;
        for (int high = count; high - low > 1;) {
            int middle = (low + high) / 2;
            (first_tiles[middle] <= tile ? low : high) = middle;
        }
        return low;
    }
};

using Ranges = Table<120>;

__global__ void __launch_bounds__(THREADS)
    measure(const __grid_constant__ Ranges ranges, const float *grad, double *partials) {
    double squares = 0;
    int64_t zeros = 0;
    for (int64_t tile = blockIdx.x; tile < ranges.tiles; tile += gridDim.x) {
        const int s = ranges.segment_of(tile);
        const auto run = run_of<float>(grad, ranges.segments[s].flat, ranges.segments[s].count);
        const int64_t first = run.first_pack<PACK>() + threadIdx.x * PACK +
                              (tile - ranges.first_tiles[s]) * MEASURE_TILE;
        Pack<float, PACK> packs[MEASURE_PACKS];
#pragma unroll
        for (int p = 0; p < MEASURE_PACKS; p++)
            packs[p] = run.load<PACK>(first + p * STEP_TILE);
#pragma unroll
        for (int p = 0; p < MEASURE_PACKS; p++)
#pragma unroll
            for (int k = 0; k < PACK; k++) {
                const float value = packs[p][k];
                squares += (double)value * (double)value;
                if (value == 0 && run.has(first + p * STEP_TILE + k)) zeros++;
            }
    }
    squares = over_block(squares, Plus{});
    const double all_zeros = over_block((double)zeros, Plus{});
    if (threadIdx.x == 0) {
        partials[2 * blockIdx.x] = squares;
        partials[2 * blockIdx.x + 1] = all_zeros;
    }
}

/* Block 0 adds up the squares, and block 1 the zeros. */
__global__ void __launch_bounds__(THREADS)
    total(const double *partials, int count, double *totals) {
    double sum = 0;
    for (int i = threadIdx.x; i < count; i += THREADS)
        sum += partials[2 * i + blockIdx.x];
    sum = over_block(sum, Plus{});
    if (threadIdx.x == 0) totals[blockIdx.x] += sum;
}

constexpr int STEP_SEGMENTS = 48;

struct Step {
    Table<STEP_SEGMENTS> table;
    mp_update updates[STEP_SEGMENTS];
    void *grad, *param, *master, *first, *second;
    const float *factor;
    const uint8_t *skip; /* A bool tensor can hold any byte. */
};

static_assert(sizeof(Step) <= 4096 && sizeof(Ranges) <= 4000, "CUDA's limit for parameters");

template <typename Param, bool IS_ADAM>
__global__ void __launch_bounds__(THREADS) update(const __grid_constant__ Step step) {
    constexpr bool HAS_MASTER = !std::is_same_v<Param, float>;
    for (int64_t tile = blockIdx.x; tile < step.table.tiles; tile += gridDim.x) {
        const int s = step.table.segment_of(tile);
        const auto [flat, compact, count] = step.table.segments[s];
        const auto grad = run_of<float>(step.grad, flat, count);
        const int64_t i = grad.first_pack<PACK>() + threadIdx.x * PACK +
                          (tile - step.table.first_tiles[s]) * STEP_TILE;
        if (i >= count) continue;
        if (!(step.skip && *step.skip)) {
            mp_update u = step.updates[s];
            if (step.factor) u.grad_scale *= *step.factor;
            /* A buffer that is not used is a run of no elements. */
            const auto state = [at = compact, n = count](void *data, bool is_used) {
                return is_used ? run_of<float>(data, at, n) : Run<float>{nullptr, 0};
            };
            const auto weight =
                HAS_MASTER ? state(step.master, true) : run_of<float>(step.param, flat, count);
            const auto first = state(step.first, IS_ADAM || u.sgd.has_momentum);
            const auto second = state(step.second, IS_ADAM);
            auto g = grad.load<PACK>(i), w = weight.template load<PACK>(i);
            auto m = first.template load<PACK>(i), v = second.template load<PACK>(i);
            Pack<Param, PACK> rounded;
#pragma unroll
            for (int k = 0; k < PACK; k++) {
                w.at[k] = IS_ADAM ? mp_adam_element(&u, w[k], g[k], &m.at[k], &v.at[k])
                                  : mp_sgd_element(&u, w[k], g[k], &m.at[k]);
                rounded.set(k, w[k]);
            }
            weight.store(i, w);
            first.store(i, m);
            second.store(i, v);
            if (HAS_MASTER) run_of<Param>(step.param, flat, count).store(i, rounded);
        }
        grad.store(i, Pack<float, PACK>{});
    }
}

} // namespace

void mp_cuda_versions(int *runtime, int *driver) {
    *runtime = CUDART_VERSION;
    if (cudaDriverGetVersion(driver) != cudaSuccess) *driver = 0;
}

mp_status mp_cuda_measure(mp_stream stream, const mp_buffer *grad, const mp_range *ranges,
                          int64_t count, const mp_buffer *scratch, const mp_buffer *totals,
                          mp_error *err) {
    if (!mp_is(scratch, MP_FLOAT64, 2 * MP_CUDA_PARTIALS) || !mp_is(totals, MP_FLOAT64, 2))
        return mp_fail(err, MP_INVALID, "scratch must be %d float64 values, and totals 2.",
                       2 * MP_CUDA_PARTIALS);
    mp_status status = mp_check_ranges(grad, ranges, count, err);
    for (int64_t i = 0; i < count && !status;) {
        Ranges table = {};
        for (; i < count && !table.is_full(); i++)
            table.add({ranges[i].start, 0, ranges[i].stop - ranges[i].start}, grad, MEASURE_TILE);
        const int blocks = table.tiles < MP_CUDA_PARTIALS ? (int)table.tiles : MP_CUDA_PARTIALS;
        double *partials = (double *)scratch->data;
        status =
            launch(measure, stream, blocks, THREADS, err, table, (float *)grad->data, partials);
        if (!status)
            status =
                launch(total, stream, 2, THREADS, err, partials, blocks, (double *)totals->data);
    }
    return status;
}

mp_status mp_cuda_step(mp_stream stream, const mp_step *step, const mp_buffer *factor,
                       const mp_buffer *skip, mp_error *err) {
    if ((factor->count && !mp_is(factor, MP_FLOAT32, 1)) ||
        (skip->count && !mp_is(skip, MP_BOOL, 1)))
        return mp_fail(err, MP_INVALID, "factor must be one float32 value, and skip one bool.");
    mp_status status = mp_check_step(step, err);
    for (int64_t i = 0; i < step->segment_count && !status;) {
        Step part = {{},
                     {},
                     step->grad.data,
                     step->param.data,
                     step->master.data,
                     step->first.data,
                     step->second.data,
                     factor->count ? (const float *)factor->data : nullptr,
                     skip->count ? (const uint8_t *)skip->data : nullptr};
        for (; i < step->segment_count && !part.table.is_full(); i++) {
            part.updates[part.table.count] =
                mp_prepare_update(step->rule, &step->hyper[i], step->grad_scale);
            part.table.add(step->segments[i], &step->grad, STEP_TILE);
        }
        status = typed(step->param.dtype, [&](auto param) {
            using Param = decltype(param);
            auto kernel = step->rule == MP_SGD ? update<Param, false> : update<Param, true>;
            return launch(kernel, stream, part.table.tiles, THREADS, err, part);
        });
    }
    return status;
}
