"""Layer placement: against Megatron's results, a brute-force optimum, and plain text expansion."""

import itertools
import random
import re

import pytest

from megapar import ConfigError, place_layers
from megapar.layers import Dealing
from tests.support.shared import vectors

NAMES = {"E": "embedding", "t": "decoder", "m": "mtp", "L": "loss"}
FIRST, LAST = "num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage"
EMBEDDING, LOSS = "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"
LAYOUT = "pipeline_model_parallel_layout"


def counts(*args, **kwargs):
    return [[len(chunk) for chunk in rank] for rank in place_layers(*args, **kwargs)]


def expand(text):
    for pattern in r"\(([^()]+)\)\*(\d+)", r"(.)\*(\d+)":
        text = re.sub(pattern, lambda found: found[1] * int(found[2]), text.replace(",", ""))
    return text


def test_megatrons_placements_from_strings_and_from_lists():
    for case in vectors("layers.json"):
        if "layers" not in case:
            continue
        args = case["args"]
        assert place_layers(**args) == case["layers"], args
        if args[LAYOUT]:
            lists = [[NAMES[c] for c in stage] for stage in expand(args[LAYOUT]).split("|")]
            assert place_layers(**{**args, LAYOUT: lists}) == case["layers"], args


def test_what_megatron_refuses_is_refused_or_only_uneven():
    placed = 0
    for args in [case["args"] for case in vectors("layers.json") if "error" in case]:
        try:
            layers = place_layers(**args)
        except ConfigError:
            continue
        placed += 1
        assert args[LAYOUT] is None
        in_order = [
            layer for chunk in zip(*layers, strict=True) for part in chunk for layer in part
        ]
        assert in_order == list(range(args["num_layers"])), args
        assert args[FIRST] in (None, sum(map(len, layers[0])))
        assert args[LAST] in (None, sum(map(len, layers[-1])))
    assert placed == 19


def test_spare_layers_avoid_the_head_then_the_embedding():
    assert counts(9, 4) == [[2], [2], [3], [2]]
    assert counts(10, 4) == [[2], [3], [3], [2]]
    assert counts(11, 4) == [[3], [3], [3], [2]]
    assert counts(7, 2, 2) == [[2, 2], [2, 1]]
    assert counts(7, 2, placement="v") == [[2, 1], [2, 2]]
    assert counts(9, 4, head_cost=3) == [[3], [3], [3], [0]]
    assert counts(8, 4, head_cost=3) == [[2], [2], [2], [2]]


@pytest.mark.parametrize(("chunks", "placement"), [(1, "loop"), (2, "loop"), (2, "v")])
def test_no_other_placement_has_a_lighter_heaviest_rank(chunks, placement):
    rng = random.Random(chunks)
    for _ in range(60):
        ranks = rng.randint(2, 4 - chunks + 1)
        stages = ranks * chunks
        layers = stages * rng.randint(1, 2) + rng.randrange(1, stages)
        costs = {name: rng.choice([0, 0.25, 1, 2.5, 6]) for name in ("embedding_cost", "head_cost")}
        owners = [*range(ranks), *range(ranks)[:: -1 if placement == "v" else 1]][:stages]
        extra = [costs["embedding_cost"], *[0] * (stages - 2), costs["head_cost"]]

        best = float("inf")
        for cuts in itertools.combinations_with_replacement(range(layers + 1), stages - 1):
            sizes = [b - a for a, b in itertools.pairwise([0, *cuts, layers])]
            if all(size + cost >= 1 for size, cost in zip(sizes, extra, strict=True)):
                loads = [0] * ranks
                for owner, size, cost in zip(owners, sizes, extra, strict=True):
                    loads[owner] += size + cost
                best = min(best, max(loads))

        loads = [sum(rank) for rank in counts(layers, ranks, chunks, placement=placement, **costs)]
        assert sum(loads) == layers
        loads[0] += extra[0]
        loads[owners[-1]] += extra[-1]
        assert max(loads) == best, (layers, ranks, costs)


def test_a_v_goes_down_the_ranks_and_back():
    assert place_layers(4, 2, placement="v") == [[[0], [3]], [[1], [2]]]
    assert counts(8, 2, placement="v", **{FIRST: 1, LAST: 1}) == [[1, 1], [3, 3]]
    assert counts(31, 2, placement="v", **{LAST: 2}) == [[9, 2], [10, 10]]
    assert counts(6, 2, placement="v", **{EMBEDDING: True, LOSS: True}) == [[1, 1], [2, 2]]
    assert place_layers(3, 2, placement="v", **{LAYOUT: "E|tt|t|L"}) == [[[], []], [[0, 1], [2]]]


def test_random_strings_are_read_as_text_substitution_reads_them():
    rng = random.Random(0)
    pieces = ["t", "t", "|", "|", ",", "t*2", "(t|)*2", "(t*3|t)*0", "|*2", "(", ")", "*", "1", " "]
    accepted = 0
    for _ in range(3000):
        text = "Et" + "".join(rng.choices(pieces, k=rng.randint(0, 5))) + "|L"
        plain = expand(text)
        try:
            found = counts(plain.count("t"), plain.count("|") + 1, **{LAYOUT: text})
        except ConfigError:
            odd = re.search(r"\*\d+\*|\([^)]*\(|\)\*0+\d*[^t|]", text.replace(",", ""))
            assert odd or not re.fullmatch(r"E[t|]*t[t|]*L", plain), text
        else:
            accepted += 1
            assert found == [[stage.count("t")] for stage in plain.split("|")], text
    assert accepted > 500


@pytest.mark.parametrize(
    ("marked", "reason"),
    [
        ("Et>x|tL", "only E"),
        ("Et> |tL", "only E"),
        ("Et>é|tL", "only E"),
        ("Et>\0|tL", "only E"),
        ("Et>\ud800|tL", "only E"),
        ("E>(t|tL", "never closed"),
        ("E(t>(t)*2)*2|L", "nested"),
        ("Et>)*2|L", r"no '\('"),
        ("E(tt)>|L", "must follow"),
        ("E>()*2|L", "hold nothing"),
        ("Et*>-1|L", "a number"),
        ("Et|tL*>", "a number"),
        ("Et*2>*2|L", "to repeat"),
        (">t|tL", "begin with the embedding"),
        (">", "begin with the embedding"),
        ("(>Et|)*2L", "only once"),
        ("Et>L|", "follow the loss"),
        ("Et|t>", "end with the loss"),
        ("Em>t|tL", "after every decoder"),
        ("Ettm|>mL", "in one stage"),
        ("Et*>99999999999999999999999|L", "limit of 65536 characters"),
        ("E(t*300|)*>300L", "limit of 65536 characters"),
        ("Ett>|*20000L", "limit of 16384 stages"),
        ("E" + "t" * 99 + ">?" + "t" * 99, "only E"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_malformed_layout_is_pointed_at(marked, reason):
    at, text = marked.index(">"), marked.replace(">", "")
    with pytest.raises(ConfigError, match=reason) as caught:
        place_layers(2, 2, **{LAYOUT: text})
    first, shown, caret = str(caught.value).split("\n")
    assert (f"index {at} " if at < len(text) else "its end") in first
    assert shown[caret.index("^") :][:1] == re.sub("[^ -~]", "?", text[at : at + 1])


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((3, 4), {}, "size=4 is more than the model's 3 layers"),
        ((3, 2, 2), {}, "makes 4 stages, more than the model's 3"),
        ((4, 1, 2), {}, "needs a pipeline_model_parallel_size above 1"),
        ((4, 2, 3), {"placement": "v"}, "two chunks"),
        ((4, 2), {"placement": "w"}, "'loop' or 'v'"),
        ((0, 1), {}, "num_layers=0"),
        ((2**40, 2), {}, "from 1 to 16384"),
        ((4, 0), {}, "pipeline_model_parallel_size=0"),
        ((4, 200, 200), {}, "limit of 16384 stages"),
        ((4.0, 2), {}, "must be an int"),
        ((4, 2, 0), {}, "at least 1"),
        ((4, 2), {LOSS: "no"}, "True or False"),
        ((5, 2), {"head_cost": float("nan")}, "head_cost=nan"),
        ((5, 2), {"head_cost": 10**400}, "head_cost=inf"),
        ((5, 2), {"embedding_cost": "1"}, "must be a number"),
        ((5, 2), {FIRST: 1, LAST: 3}, "5 layers, and no other stage"),
        ((5, 2), {FIRST: 4, LAST: 3}, "5 layers, and that is too few"),
        ((5, 3), {FIRST: 4}, "2 more must be left"),
        ((5, 1), {FIRST: 5, LAST: 4}, "one rank holds them all"),
        ((8, 2, 2), {FIRST: 1}, "Use at least 2"),
        ((8, 2), {FIRST: 3, LOSS: True}, "Leave one out"),
        ((3, 2), {LAYOUT: "Et|tL"}, "2 decoder layers, but the model has 3"),
        ((3, 2), {LAYOUT: "Et|t|tL"}, "3 stages"),
        ((2, 2, 2), {LAYOUT: "Et|tL"}, "size=2 makes 4"),
        ((2, 2), {LAYOUT: "Et|tL", "placement": "v"}, "makes 4"),
        ((2, 2), {LAYOUT: ["embedding", "loss"]}, "one list for each stage"),
        ((2, 2), {LAYOUT: [["embedding"], ["decodr"]]}, "stage 1.*Did you mean 'decoder'"),
        ((2, 2), {LAYOUT: [["embedding"], ["decoder"]]}, "stage 1: the last stage must end"),
    ],
)
def test_bad_arguments_are_explained(args, kwargs, message):
    with pytest.raises(ConfigError, match=message):
        place_layers(*args, **kwargs)


def test_a_dealing_is_checked_before_the_model_is_known():
    dealing = Dealing(2, **{LAYOUT: "E|t|tt|L"})
    assert (dealing.chunks, dealing.bounds(3)) == (2, [0, 0, 1, 3, 3])
    with pytest.raises(ConfigError, match="multi-token prediction"):
        Dealing(2, **{LAYOUT: "Et|tmL"})
    with pytest.raises(ConfigError, match="Use at least 2"):
        Dealing(2, 2, 1)
