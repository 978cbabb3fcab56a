"""The parity matrix: every layout and feature, on every transport, equals a plain PyTorch loop.

The whole takes too long for CI. Each subject has its usual rows, and more for `-m exhaustive`.
"""

import itertools

import pytest

from tests.support import architectures, emulated, encoders, experts, models, nemo
from tests.support.hosts import Spread
from tests.support.modes import MODES
from tests.support.parity import (
    CLIP,
    COMM_TYPES,
    FRONT_ENDS,
    KERNELS,
    RECOMPUTATION,
    SCHEDULES,
    adamw,
    expected,
    rows,
    sgd,
    train,
)
from tests.support.training import Layout, each

LAYOUTS = [
    Layout(dp=2),
    Layout(dp=3),
    Layout(tp=2),
    Layout(pp=2),
    Layout(pp=4),
    Layout(tp=2, pp=2),
    Layout(tp=2, pp=2, dp=2),
]
TRANSPORTS = ["megapar", "gloo", "strict"]
CASES = list(
    itertools.product(
        [models.ours, models.plain, models.llama, models.gpt2], [False, True], [sgd, adamw]
    )
)
TIED_LLAMA, TIED_GPT2 = (models.llama, True, sgd), (models.gpt2, True, sgd)
PLAIN, DEEP = (models.plain, False, adamw), (models.deep, True, sgd)

MORE_BASICS = [
    *rows([Layout(2, 2, 2)], ["strict"], [TIED_LLAMA], ["layerzero-of-4"], ["zbv"]),
    *rows([Layout()], ["megapar"], CASES),
    *rows(LAYOUTS, TRANSPORTS, CASES),
    *rows([Layout(pp=2)], TRANSPORTS, [TIED_GPT2], [*SCHEDULES, "own", "searched"]),
    *rows(
        [Layout(pp=2)], ["megapar"], [PLAIN], SCHEDULES, ["runs-of-2", "first-block", "selective"]
    ),
    *rows([Layout(), Layout(tp=2)], ["megapar"], [TIED_LLAMA], RECOMPUTATION),
    *rows([Layout(pp=4)], ["strict"], [DEEP], SCHEDULES),
    *rows([Layout(2, 2, 2)], ["strict"], [TIED_LLAMA], [*SCHEDULES, "auto", "searched"], ["full"]),
    *rows([Layout(dp=2)], TRANSPORTS, [TIED_GPT2], MODES),
    *rows([Layout(dp=3)], ["megapar"], [PLAIN], ["overlapped", "optim_grads_params"]),
    *rows([Layout(dp=2, cp=2)], ["strict"], [PLAIN], MODES),
    *rows([Layout(tp=2, dp=2)], ["strict"], [PLAIN], [*list(MODES)[:-1], "layerzero-of-4"]),
    *rows([Layout(pp=2, dp=2)], ["strict"], [TIED_GPT2], MODES, ["1f1b", "zero-bubble"], ["full"]),
    *rows([Layout(pp=2, dp=2)], ["strict"], [PLAIN], ["prefetched", "optim"], ["zbv", "own"]),
    *rows([Layout(pp=2, dp=2)], ["strict"], [PLAIN], ["prefetched"], ["runs-of-2", "selective"]),
    *rows([Layout(2, 2, 2)], ["strict"], [TIED_LLAMA], ["prefetched", "layerzero-of-4"], ["zbv"]),
]
# Each layout meets two models; those, tying, optimizer and transport go round. Then each feature.
BASICS = [
    *(
        rows([layout], [TRANSPORTS[(turn + model) % 3]], [CASES[4 * model + (turn + model) % 4]])[0]
        for turn, layout in enumerate(LAYOUTS)
        for model in range(turn % 2, 4, 2)
    ),
    *rows([Layout()], ["megapar"], CASES[::3]),
    *rows([Layout(pp=2)], ["strict"], [TIED_GPT2], [*SCHEDULES, "own", "searched"]),
    *rows([Layout(pp=2)], ["megapar"], [PLAIN], ["zbv"], ["runs-of-2", "first-block", "selective"]),
    *rows([Layout(tp=2)], ["megapar"], [TIED_LLAMA], RECOMPUTATION),
    *rows([Layout(pp=4)], ["strict"], [DEEP], ["groups-of-3", "zero-bubble", "dualpipev"]),
    *rows([Layout(2, 2, 2)], ["strict"], [TIED_LLAMA], ["auto"], ["full"]),
    *rows([Layout(dp=2)], ["strict"], [TIED_GPT2], MODES),
    *rows([Layout(dp=2)], ["gloo"], [TIED_GPT2], ["optim"]),
    *rows([Layout(dp=3)], ["megapar"], [PLAIN], ["overlapped", "optim_grads_params"]),
    *rows([Layout(dp=2, cp=2)], ["strict"], [PLAIN], ["optim", "layerzero"]),
    *rows([Layout(pp=2, dp=2)], ["strict"], [TIED_GPT2], MODES, ["zero-bubble"], ["full"])[1::2],
    *rows([Layout(pp=2, dp=2)], ["strict"], [PLAIN], ["prefetched"], ["own", "runs-of-2"]),
]

TRANSLATOR, CAPTIONER = (encoders.translator, True, sgd), (encoders.captioner, False, adamw)
TWO_LISTS, OUR_GPT = [TRANSLATOR, CAPTIONER], (models.ours, True, sgd)
SEQ2SEQ = [(encoders.t5, True, sgd), (encoders.bart, True, adamw)]
FORKED, REPLICATED = Layout(2, 2, enc_tp=1, enc_pp=1), Layout(2, dp=2, enc_tp=1, enc_pp=1)
SPARSE_TRANSLATOR = (encoders.sparse_translator, True, sgd)
ALL_SPLIT = Layout(2, cp=2, ep=2, enc_tp=1, enc_pp=1)
ENCODERS = [
    *rows([FORKED], ["strict"], [CAPTIONER]),
    *rows([FORKED], ["strict"], [OUR_GPT], ["sp"]),
    *rows([FORKED], ["strict"], [TRANSLATOR], ["zero-bubble"], ["runs-of-2"]),
]
MORE_ENCODERS = [
    *rows([REPLICATED], ["strict"], [TRANSLATOR], ["prefetched"], ["pp-before-dp"]),
    *rows([ALL_SPLIT], ["strict"], [SPARSE_TRANSLATOR], ["sp"]),
    *rows([FORKED], ["strict"], [TRANSLATOR, OUR_GPT]),
    *rows([Layout(2, cp=2, enc_tp=1, enc_pp=1)], ["strict"], [*TWO_LISTS, OUR_GPT], ["sp"]),
    *rows([Layout(2, 2, enc_pp=1)], ["strict"], [TRANSLATOR, PLAIN], ["sp"], ["full"]),
    *rows([Layout(4, enc_tp=2, enc_pp=1)], ["strict"], [OUR_GPT], ["sp"]),
    *rows([Layout(pp=2, cp=2, enc_pp=1)], ["strict"], [TRANSLATOR, TIED_LLAMA]),
    *rows(
        [Layout(2, dp=2, ep=2, enc_tp=1, enc_pp=1)], ["strict"], [SPARSE_TRANSLATOR], ["prefetched"]
    ),
    *rows([Layout(4, ep=2, etp=2, enc_tp=2, enc_pp=1)], ["strict"], [SPARSE_TRANSLATOR]),
    *rows([Layout(enc_pp=1), Layout(2, enc_pp=2), FORKED], ["megapar", "gloo"], TWO_LISTS),
    *rows([FORKED, Layout(enc_pp=2)], ["strict"], SEQ2SEQ),
    *rows([FORKED], ["strict"], [TRANSLATOR], ["gpipe", "auto"], ["selective"]),
    *rows([REPLICATED], ["strict"], [TRANSLATOR], MODES),
    *rows([Layout(4, 3, enc_tp=2, enc_pp=2)], ["strict"], [TRANSLATOR]),
    *rows([Layout(4, dp=2, enc_tp=3, enc_pp=1)], ["strict"], [(encoders.three_headed, True, sgd)]),
]

OUR_LLAMA = (models.ours, False, adamw)
CONTEXT = [
    *rows([Layout(cp=2)], ["strict"], [OUR_LLAMA], COMM_TYPES),
    *rows([Layout(cp=2)], ["strict"], [OUR_GPT], ["p2p"], ["runs-of-2", "selective"]),
    *rows([Layout(cp=4)], ["strict"], [OUR_LLAMA], ["by-layer"]),
]
MORE_CONTEXT = [
    *rows([Layout(2, 2, cp=2)], ["strict"], [OUR_GPT], ["p2p"], ["zero-bubble"], ["prefetched"]),
    *rows([Layout(cp=2)], ["megapar", "gloo"], [OUR_GPT], COMM_TYPES, ["full", "selective"]),
    *rows([Layout(cp=2)], ["strict"], [TIED_LLAMA], COMM_TYPES, ["full", "selective"]),
    *rows([Layout(cp=4)], ["strict"], [TIED_GPT2], ["a2a", "by-layer"]),
    *rows([Layout(cp=3)], ["megapar", "gloo"], [OUR_GPT, OUR_LLAMA], ["p2p", "all_gather"]),
    *rows([Layout(cp=2)], ["strict"], [(architectures.checkpointed, True, sgd)], ["p2p", "a2a"]),
    *rows([Layout(tp=2, cp=2)], ["strict"], [OUR_GPT], COMM_TYPES),
    *rows([Layout(pp=2, cp=2)], ["strict"], [OUR_LLAMA], COMM_TYPES, ["1f1b", "zbv"], ["full"]),
    *rows([Layout(dp=2, cp=2)], ["strict"], [OUR_GPT], MODES),
    *rows([Layout(pp=2, cp=4)], ["strict"], [OUR_GPT], ["a2a+p2p"], ["interleaved"]),
    *rows([Layout(dp=2, cp=4)], ["megapar"], [OUR_LLAMA], ["a2a+p2p"], ["pp-before-dp"]),
]


NAMED = [(getattr(architectures, name), False, sgd) for name in ("mistral", "qwen2", "qwen3")]
GEMMA = (architectures.gemma, True, sgd)
LORA = [(architectures.llama_lora, True, sgd), (architectures.gpt2_lora, True, sgd)]
CLASSIFIERS = [(architectures.bert, False, sgd), (architectures.vit, False, sgd)]
TRANSFORMERS = [*NAMED, GEMMA, *LORA, (architectures.checkpointed, False, sgd), *CLASSIFIERS]
ARCHITECTURES = [
    *rows([Layout(tp=2)], ["strict"], [*NAMED, GEMMA, *LORA], ["sp"]),
    *rows([Layout(pp=2)], ["strict"], [GEMMA, *TRANSFORMERS[-4:]]),
    *rows([Layout(cp=2)], ["strict"], NAMED[2:]),
    *rows([Layout(dp=2)], ["strict"], [NAMED[0], GEMMA, LORA[0]], ["optim_grads_params"]),
]
MORE_ARCHITECTURES = [
    *rows([Layout(dp=2)], ["strict"], TRANSFORMERS[:-2], ["optim_grads_params"]),
    *rows([Layout(tp=2, pp=2)], ["strict"], TRANSFORMERS),
    *rows([Layout(cp=2)], ["strict"], [*NAMED, LORA[0]]),
    *rows([Layout(cp=2)], ["strict"], [GEMMA, LORA[1], *CLASSIFIERS]),
    *rows([Layout(tp=4), Layout(pp=4)], ["megapar"], TRANSFORMERS),
    *rows([Layout(pp=2)], ["gloo"], [GEMMA, *LORA, *CLASSIFIERS], ["interleaved", "zbv"]),
    *rows([Layout(dp=2)], ["megapar"], LORA, MODES),
    *rows([Layout(2, 2, 2)], ["strict"], [GEMMA, *LORA], ["prefetched"], ["zero-bubble"]),
]

LOOPS = [
    *rows([Layout(pp=2, dp=2)], ["strict"], [TIED_GPT2], FRONT_ENDS, ["prefetched"]),
    *rows([Layout(cp=2)], ["strict"], [OUR_LLAMA], FRONT_ENDS),
]
MORE_LOOPS = [
    *rows([Layout(tp=2, pp=2)], ["strict"], [PLAIN], FRONT_ENDS, ["zbv"], ["full"]),
    *rows([Layout(), *LAYOUTS], ["megapar"], [TIED_LLAMA, PLAIN], FRONT_ENDS),
    *rows([Layout(dp=2)], ["gloo"], [OUR_GPT], FRONT_ENDS, MODES),
    *rows([FORKED], ["strict"], [TRANSLATOR], FRONT_ENDS),
    *rows([Layout(tp=2)], ["strict"], [TIED_LLAMA], FRONT_ENDS, ["sp"]),
    *rows([Layout(dp=2, ep=2)], ["strict"], [(experts.mixed, True, sgd)], FRONT_ENDS),
]

SEQUENCE = [
    *rows([Layout(tp=2)], ["strict"], [OUR_GPT, TIED_GPT2], ["sp"], ["selective"]),
    *rows([Layout(tp=2, pp=2)], ["strict"], [TIED_LLAMA], ["sp"], ["zbv"], ["runs-of-2"]),
]
MORE_SEQUENCE = [
    *rows([Layout(tp=2, dp=2)], ["strict"], [PLAIN], ["sp"], ["prefetched"]),
    *rows([Layout(2, 2, cp=2)], ["strict"], [OUR_LLAMA], ["sp"]),
    *rows([Layout(tp=2)], ["megapar", "gloo"], [OUR_LLAMA, PLAIN, TIED_LLAMA], ["sp"]),
    *rows([Layout(tp=2)], ["megapar"], [*LORA, GEMMA, *CLASSIFIERS], ["sp"], ["selective"]),
    *rows([Layout(tp=4)], ["strict"], [OUR_GPT, PLAIN], ["sp"]),
    *rows([Layout(tp=2, pp=2)], ["strict"], [PLAIN], ["sp"], ["gpipe", "interleaved", "auto"]),
    *rows([Layout(pp=2, cp=2)], ["strict"], [TIED_LLAMA], ["zero-bubble", "dualpipev"], ["full"]),
    *rows([Layout(tp=2, dp=2)], ["strict"], [TIED_LLAMA], ["sp"], ["optim", "layerzero-of-4"]),
    *rows([Layout(2, 2, cp=2)], ["strict"], [TIED_GPT2], ["sp"], ["prefetched"], ["selective"]),
]

REDUCED = [(nemo.reduced, True, sgd), (nemo.reduced_by_microbatch, False, sgd)]
STAGED = [(nemo.staged, True, sgd), (nemo.staged_by_microbatch, False, sgd)]
NEMO_GPT, STAGED_EXPERTS = (nemo.gpt, True, sgd), (nemo.staged_experts, False, sgd)
PROTOCOL = [
    *rows([Layout(pp=2, dp=2)], ["strict"], [*REDUCED, STAGED[1]]),
    *rows([Layout(pp=2, dp=2)], ["strict"], STAGED[:1], ["zbv", "interleaved"], ["prefetched"]),
    *rows([Layout(cp=2)], ["strict"], [NEMO_GPT], ["p2p"]),
]
MORE_PROTOCOL = [
    *rows([Layout(2, 2, 2)], ["strict"], [*REDUCED, STAGED[1]]),
    *rows([Layout(), Layout(dp=2), Layout(tp=2), Layout(pp=2)], ["megapar"], [*REDUCED, *STAGED]),
    *rows([Layout(pp=2)], ["megapar"], STAGED, [*SCHEDULES, "own", "auto"]),
    *rows([Layout(pp=4)], ["gloo"], STAGED),
    *rows([Layout(tp=2, pp=2)], ["strict"], STAGED[:1], ["1f1b", "interleaved", "zbv"]),
    *rows([Layout(tp=2)], ["megapar"], [REDUCED[0], NEMO_GPT], ["sp"], ["full"]),
    *rows([Layout(cp=2)], ["strict"], REDUCED),
    *rows([Layout(dp=2)], ["megapar"], REDUCED[:1], MODES),
    *rows([Layout(pp=2, dp=2)], ["strict"], STAGED[:1], ["pytorch", "overlapped", "optim"]),
    *rows([Layout(enc_pp=1)], ["megapar"], [NEMO_GPT]),
    *rows([Layout(pp=2, dp=2, ep=2)], ["strict"], [(nemo.sparse_gpt, True, sgd), STAGED_EXPERTS]),
    *rows([Layout(pp=2, dp=2, ep=2)], ["strict"], [STAGED_EXPERTS], ["bare-stage"], ["prefetched"]),
    *rows([Layout(tp=2, pp=2)], ["strict"], [STAGED_EXPERTS], ["bare-stage", "zbv"]),
]

MIXED, SPARSE = (experts.mixed, True, sgd), (experts.sparse, False, adamw)
EP2, BOTH_MOE = Layout(dp=2, ep=2), [MIXED, SPARSE]
EXPERTS = [
    *rows([Layout()], ["megapar"], [MIXED]),
    *rows([EP2], ["strict"], BOTH_MOE),
    *rows([EP2], ["strict"], [MIXED], ["prefetched"], ["full"]),
    *rows([Layout(tp=2, dp=2, ep=2)], ["strict"], [MIXED]),
    *rows([Layout(tp=2, dp=2, ep=2)], ["strict"], [SPARSE], ["sp"], ["selective-moe"]),
    *rows([Layout(pp=2, cp=2, ep=2)], ["strict"], BOTH_MOE, ["zero-bubble"]),
]
MORE_EXPERTS = [
    *rows([EP2, Layout(tp=2), Layout(dp=3)], ["megapar", "gloo"], BOTH_MOE),
    *rows([Layout(dp=6, ep=2), Layout(tp=2, dp=2, ep=4, etp=1)], ["megapar"], [MIXED]),
    *rows([Layout(tp=2, etp=1), Layout(tp=2, dp=3, etp=3)], ["strict"], [MIXED], ["sp", "full"]),
    *rows(
        [Layout(tp=2, dp=2, ep=2, etp=1)],
        ["strict"],
        [MIXED],
        [*list(MODES)[:-1], "layerzero-of-4"],
    ),
    *rows([Layout(dp=2, cp=2, ep=2)], ["strict"], [SPARSE], MODES),
    *rows([EP2], ["strict"], [MIXED], [*MODES, *RECOMPUTATION]),
    *rows([Layout(tp=2, cp=2, ep=2)], ["strict"], BOTH_MOE, ["sp"], ["full"]),
    *rows([Layout(pp=2, dp=2, ep=2)], ["strict"], [MIXED], [*SCHEDULES, "auto"], ["full"]),
    *rows([Layout(pp=2, dp=2, ep=2)], ["strict"], [SPARSE], ["prefetched"], ["1f1b", "zbv"]),
    *rows([Layout(2, 2, ep=2, etp=1)], ["strict"], [SPARSE], ["pp-before-dp"], ["sp"]),
    *rows([Layout(2, ep=2, etp=1, enc_tp=1, enc_pp=1)], ["strict"], [SPARSE]),
]

EVERY_AXIS, WITH_ENCODER = Layout(2, 2, 2, cp=2, ep=2), Layout(2, 1, 2, 2, 2, enc_tp=1, enc_pp=2)
TOGETHER = [
    *rows([EVERY_AXIS], ["strict"], [SPARSE], ["sp"], ["pp-before-dp"], ["prefetched"], ["zbv"]),
]
MORE_TOGETHER = [
    *rows([WITH_ENCODER], ["strict"], [SPARSE_TRANSLATOR], ["sp"]),
    *rows([EVERY_AXIS, WITH_ENCODER], ["megapar"], [SPARSE], ["sp"], ["full"]),
    *rows([Layout(2, 2, 2, cp=2, ep=4, etp=1)], ["strict"], [MIXED], ["sp"], ["pp-before-dp"]),
]

GPU_PATHS = [
    *rows([Layout(tp=2)], ["megapar"], [OUR_LLAMA, SPARSE], KERNELS),
    *rows([Layout(pp=2, cp=2, ep=2)], ["megapar_nccl"], [SPARSE], ["prefetched"]),
]
MORE_GPU_PATHS = [
    *rows([EP2], ["strict"], [MIXED], KERNELS, ["prefetched", "optim"]),
    *rows([Layout(pp=2)], ["strict"], [OUR_LLAMA], KERNELS, ["zero-bubble"]),
    *rows([Layout(2, 2, 2)], ["megapar_nccl"], [TIED_LLAMA], ["sp"], ["overlapped", "zbv"]),
    *rows([FORKED], ["megapar_nccl"], [TRANSLATOR]),
]

HOSTS = rows([Spread(tp=2, dp=2, hosts="0101")], ["megapar"], [PLAIN], ["overlapped"])
MORE_HOSTS = [
    *rows([Spread(dp=3, hosts="001")], ["megapar"], [PLAIN], [*MODES][:-1]),
    *rows([Spread(dp=4, hosts="0110")], ["megapar"], [TIED_GPT2], ["prefetched"], FRONT_ENDS),
    *rows([Spread(pp=4, hosts="0011")], ["megapar"], [DEEP], SCHEDULES),
    *rows([Spread(pp=4, hosts="0101")], ["megapar", "gloo"], [DEEP], ["zbv", "dualpipev"]),
    *rows([Spread(cp=3, hosts="010")], ["megapar"], [OUR_GPT], ["p2p", "all_gather"]),
    *rows([Spread(2, 2, hosts="0012")], ["megapar"], [TIED_LLAMA], ["sp"]),
    *rows([Spread(tp=2, dp=2, ep=2, hosts="0011")], ["megapar"], [SPARSE], ["sp"]),
    *rows([Spread(2, 2, 2, hosts="00001111")], ["megapar", "gloo"], [TIED_LLAMA]),
]

USUAL = [*BASICS, *ENCODERS, *CONTEXT, *ARCHITECTURES, *LOOPS, *SEQUENCE, *PROTOCOL, *EXPERTS]
USUAL += [*TOGETHER, *GPU_PATHS, *HOSTS]
MORE = [*MORE_BASICS, *MORE_ENCODERS, *MORE_CONTEXT, *MORE_ARCHITECTURES, *MORE_LOOPS]
MORE += [
    *MORE_SEQUENCE,
    *MORE_PROTOCOL,
    *MORE_EXPERTS,
    *MORE_TOGETHER,
    *MORE_GPU_PATHS,
    *MORE_HOSTS,
]
# The rows of one layout and transport are run by one job.
MATRIX = sorted(dict.fromkeys(USUAL + MORE), key=lambda row: (str(row.layout), row.transport))


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=() if row in USUAL else pytest.mark.exhaustive) for row in MATRIX],
    ids=str,
)
def test_equals_one_process(row, request):
    chosen = (
        item.callspec.params["row"]
        for item in request.session.items
        if item.function is test_equals_one_process
    )
    job = [other for other in chosen if other[:2] == row[:2]]
    if any("cuda-kernels" in other.features for other in job) or row.transport == "megapar_nccl":
        emulated.build()
    case, (first, *others) = row.case, each(row.layout, train, job)[row]
    assert min(expected(case).norms) > CLIP  # So clipping shapes the weights.
    first.assert_equals(expected(case))
    for other in others:
        assert (other.losses, other.norms) == (first.losses, first.norms)


def axes_of(row):
    sizes = {axis: getattr(row.layout, axis) for axis in ("tp", "pp", "dp", "cp", "ep")}
    others = {
        "sp": "sp" in row.features,
        "etp": row.layout.etp not in (None, row.layout.tp),
        "encoder": row.layout.enc_pp > 0,
        "pp-before-dp": "pp-before-dp" in row.features,
    }
    return {axis for axis, size in sizes.items() if size > 1} | {a for a in others if others[a]}


def test_each_axis_is_paired_with_each_other_on_the_strict_transport():
    strict = [axes_of(row) for row in MATRIX if row.transport == "strict"]
    axes = set().union(*strict)
    assert len(axes) == 9
    pairs = itertools.combinations(sorted(axes), 2)
    assert [pair for pair in pairs if not any(set(pair) <= row for row in strict)] == []
