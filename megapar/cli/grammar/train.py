"""The arguments of `megapar train`."""

import argparse
from pathlib import Path

from megapar.cli.grammar import values
from megapar.cli.grammar.schedule import NAMES

HELP = "train a GPT on a text or on token files"
ABOUT = "Train a GPT on a text or on token files, then print a sample. Run again, it resumes."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to train").add_argument
    add(
        "--data",
        type=Path,
        metavar="FILE",
        help="a text, taken as bytes, or the prefix of a .bin and .idx "
        "(default: Python's own documentation)",
    )
    add(
        "--config",
        type=Path,
        metavar="FILE",
        help="GPTConfig's fields in YAML or JSON, or a Hugging Face config.json "
        "(default: a tiny Llama)",
    )
    add(
        "--seq-length",
        type=values.count,
        metavar="N",
        help="tokens in a sequence (default: the model's)",
    )
    add(
        "--experts",
        type=values.count,
        metavar="N",
        help="make each MLP a mixture of this many experts (default: as the model has it)",
    )
    add("--topk", type=values.count, metavar="N", help="experts for each token (default: 2)")
    add("--steps", type=values.count, default=500, metavar="N", help="steps in all (default: 500)")
    add(
        "--batch-size",
        type=values.count,
        default=24,
        metavar="N",
        help="sequences in a step, over all ranks (default: 24)",
    )
    add("--lr", type=values.rate, default=2e-3, metavar="X", help="learning rate (default: 0.002)")
    add(
        "--precision",
        choices=["32-true", "bf16-mixed", "bf16-true", "16-mixed", "16-true"],
        default="32-true",
        help="as for Lightning's Trainer; 16-bit weights get fp32 masters (default: 32-true)",
    )
    add("--seed", type=values.seed, default=0, metavar="N", help="for all randomness (default: 0)")

    add = parser.add_argument_group("how to split it").add_argument
    add(
        "--devices",
        type=values.count,
        metavar="N",
        help="ranks on this host (default: every GPU, or on the CPU as few as the sizes need)",
    )
    add("--tp", type=values.count, default=1, metavar="N", help="tensor-parallel size (default: 1)")
    add("--sp", action="store_true", help="split the sequence among the tensor-parallel ranks too")
    add("--pp", type=values.count, default=1, metavar="N", help="pipeline ranks (default: 1)")
    add(
        "--encoder-pp",
        type=values.count,
        default=0,
        metavar="N",
        help="more pipeline ranks, which come first and have their own tensor size (default: none)",
    )
    add("--encoder-tp", type=values.count, metavar="N", help="that tensor size (default: --tp)")
    add("--cp", type=values.count, default=1, metavar="N", help="ranks to a sequence (default: 1)")
    add(
        "--cp-comm-type",
        nargs="+",
        choices=["p2p", "all_gather", "a2a", "a2a+p2p"],
        metavar="NAME",
        help="how attention spans them: p2p, all_gather, a2a or a2a+p2p; one for all layers, or "
        "one for each (default: p2p)",
    )
    add(
        "--cp-hierarchy",
        nargs=2,
        type=values.count,
        metavar=("A2A", "RING"),
        help="for a2a+p2p, two sizes whose product is --cp",
    )
    add(
        "--ep",
        type=values.count,
        default=1,
        metavar="N",
        help="ranks among which experts are dealt (default: 1)",
    )
    add("--etp", type=values.count, metavar="N", help="ranks that share one expert (default: --tp)")
    add(
        "--moe-extended-tp",
        action="store_true",
        help="split every expert over --tp times --ep ranks, and deal none out",
    )
    add(
        "--pp-before-dp",
        action="store_true",
        help="give neighbouring ranks to a pipeline's stages, not to a stage's replicas",
    )
    add(
        "--schedule",
        choices=[name for name in NAMES if name != "forward-only"],
        help="the pipeline's (default: 1f1b, or interleaved with --chunks)",
    )
    add(
        "--chunks",
        type=values.count,
        metavar="N",
        help="virtual stages on each pipeline rank (default: 2 for interleaved and in a V, else 1)",
    )
    add(
        "--sharding",
        choices=["no_shard", "optim", "optim_grads", "optim_grads_params"],
        default="optim",
        help="what replicas share out: nothing, the optimizer's state, also the gradients, or also "
        "the weights (default: optim)",
    )
    add(
        "--recompute",
        choices=["none", "selective", "full"],
        default="none",
        help="what the backward pass runs again, to save memory: attention, or whole layers "
        "(default: none)",
    )
    add(
        "--micro-batch-size",
        type=values.count,
        metavar="N",
        help="sequences in a pass (default: a replica's share, split only to fill a pipeline)",
    )
    add(
        "--check-replicas-every",
        type=values.count,
        metavar="N",
        help="steps between checks that all copies of each weight agree (default: never)",
    )
    add(
        "--accelerator",
        choices=["auto", "cpu", "gpu"],
        default="auto",
        help="(default: GPUs, if there are any)",
    )

    add = parser.add_argument_group("what comes out").add_argument
    add(
        "--out",
        type=Path,
        default=Path("runs/train"),
        metavar="DIR",
        help="for logs and checkpoints (default: runs/train)",
    )
    add(
        "--save-every",
        type=values.count,
        default=100,
        metavar="N",
        help="steps between checkpoints and validations (default: 100)",
    )
    add(
        "--trace",
        action="store_true",
        help="print where three steps' time goes, and write their timeline to trace.json in --out",
    )
    add(
        "--prompt",
        type=values.prose,
        metavar="TEXT",
        help='how the sample begins (default: "The ")',
    )
