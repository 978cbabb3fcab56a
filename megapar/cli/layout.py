"""Turns the flags about splitting into a layout that fits the machine, the model and the batch.

The strategy has the same rules, but applies them once the ranks are up. Here a mistake costs no
launch, and the message speaks of flags.
"""

import math
from argparse import Namespace
from dataclasses import dataclass

import torch

from megapar._core.schedule import generators
from megapar.cli.experts import ExpertSizes, expert_sizes
from megapar.cli.ranks import launched_shape
from megapar.errors import ConfigError
from megapar.fields import divisors
from megapar.llm import GPTConfig
from megapar.sequence.attention import CommTypes

__all__ = ["Layout", "choose_layout"]


@dataclass(frozen=True)
class Layout:
    accelerator: str
    hosts: int
    devices: int  # On each host.
    tp: int
    pp: int
    chunks: int | None  # Stages on each rank of a pipeline.
    replica_batch_size: int
    micro_batch_size: int
    cp: int
    comm_types: CommTypes
    experts: ExpertSizes
    encoder_tp: int
    encoder_pp: int


def choose_layout(args: Namespace, config: GPTConfig) -> Layout:
    _check_model(config, "--tp", args.tp, args.pp)
    encoder_tp, stages = _encoder_tp(args, config), args.encoder_pp + args.pp
    if args.sp and args.tp == 1:
        raise ConfigError("--sp is for tensor-parallel ranks. Add --tp 2 or more, or leave it out.")
    chunks = _chunks(args, config.num_layers)
    comm_types = _comm_types(args, config)
    ranks = (args.tp * args.pp + encoder_tp * args.encoder_pp) * args.cp  # Of one replica.
    experts = expert_sizes(args, config)
    fits = (args.tp, args.tp * args.cp) if experts.ep == 1 else (args.tp * args.cp,)
    if args.pp_before_dp and args.pp > 1 and experts.ep * experts.etp not in fits:
        raise ConfigError(
            f"With --pp-before-dp, the experts' {experts.ep * experts.etp} ranks (--ep times "
            f"--etp) must be the {args.tp * args.cp} of --tp times --cp. Change them, or leave "
            "it out."
        )
    expert_ranks = experts.ep * experts.etp * args.pp  # They hold each expert once.
    fewest = ranks * expert_ranks // math.gcd(expert_ranks, args.tp * args.pp * args.cp)
    accelerator, hosts, devices = _machine(args, fewest)
    replicas, left_over = divmod(hosts * devices, ranks)
    encoder = f", with {encoder_tp * args.encoder_pp * args.cp} more for the encoder,"
    encoder *= bool(args.encoder_pp)
    if left_over:
        context = f" times --cp {args.cp}" if args.cp > 1 else ""
        raise ConfigError(
            f"--tp {args.tp} times --pp {args.pp}{context}{encoder} must divide the "
            f"{hosts * devices} devices. Use a multiple of {ranks} as --devices."
        )
    if hosts * devices % fewest:
        raise ConfigError(
            f"The experts lie on {expert_ranks} ranks (--ep times --etp times --pp), which must "
            f"divide the {replicas * args.tp * args.pp * args.cp} devices"
            f"{' of the decoder' * bool(encoder)}. Use a multiple of {fewest} as --devices."
        )
    share, left_over = divmod(args.batch_size, replicas)
    if left_over:
        raise ConfigError(
            f"--batch-size {args.batch_size} must be a multiple of the {replicas} data-parallel "
            f"replicas of {ranks} devices. Use {(share + 1) * replicas}."
        )
    micro = args.micro_batch_size or _default_micro_batch_size(share, stages)
    if share % micro:
        raise ConfigError(
            f"--micro-batch-size {micro} must divide the {share} sequences that each replica "
            f"gets of --batch-size {args.batch_size}. Use one of {divisors(share)}."
        )
    return Layout(
        accelerator,
        hosts,
        devices,
        args.tp,
        args.pp,
        chunks,
        share,
        micro,
        args.cp,
        comm_types,
        experts,
        encoder_tp,
        args.encoder_pp,
    )


def _check_model(config: GPTConfig, flag: str, tp: int, pp: int) -> None:
    heads, groups, ffn = config.num_attention_heads, config.num_query_groups, config.ffn_hidden_size
    fits = [n for n in divisors(groups) if ffn % n == 0]
    if tp not in fits:
        raise ConfigError(
            f"{flag} {tp} must divide the model's num_attention_heads={heads}, "
            f"num_query_groups={groups} and ffn_hidden_size={ffn}. Use one of {fits}."
        )
    if pp > config.num_layers:
        raise ConfigError(
            f"--pp {pp} is more stages than the model's num_layers={config.num_layers}. "
            f"Use at most {config.num_layers}."
        )


def _encoder_tp(args: Namespace, config: GPTConfig) -> int:
    """Return the tensor size of the stages that come first, or 0 if there are none."""
    if not args.encoder_pp:
        if args.encoder_tp:
            raise ConfigError(
                "--encoder-tp is for stages of their own. Add --encoder-pp 1 or more, or leave it "
                "out."
            )
        return 0
    tp: int = args.encoder_tp or args.tp
    if tp > args.tp:
        raise ConfigError(f"--encoder-tp {tp} must be at most --tp {args.tp}.")
    _check_model(config, "--encoder-tp", tp, args.pp)
    if args.encoder_pp + args.pp > config.num_layers:
        raise ConfigError(
            f"--encoder-pp {args.encoder_pp} and --pp {args.pp} make more stages than the model's "
            f"num_layers={config.num_layers}. Lower one of them."
        )
    return tp


def _comm_types(args: Namespace, config: GPTConfig) -> CommTypes:
    """Return what the flags say, having checked it together with what the config says."""
    names = args.cp_comm_type
    flags = CommTypes(names[0] if names and len(names) == 1 else names, args.cp_hierarchy)
    if args.cp == 1:
        if flags != CommTypes():
            flag = "--cp-comm-type" if names else "--cp-hierarchy"
            raise ConfigError(
                f"{flag} is for a split sequence. Add --cp 2 or more, or leave it out."
            )
        return flags
    try:
        joined = flags.joined_with(config.comm_types)
        joined.check_layers(config.num_layers)
        joined.check_ranks(args.cp)
        heads = config.num_attention_heads // args.tp, config.num_query_groups // args.tp
        joined.check_heads(args.cp, *heads)
    except ConfigError as error:
        message = str(error).replace("hierarchical_context_parallel_sizes", "--cp-hierarchy")
        message = message.replace("cp_comm_type", "--cp-comm-type")
        raise ConfigError(message.replace("context_parallel_size", "--cp")) from None
    return flags


def _chunks(args: Namespace, layers: int) -> int | None:
    name, given = args.schedule, args.chunks
    if args.pp + args.encoder_pp == 1:
        if name or given:
            flag = "--schedule" if name else "--chunks"
            raise ConfigError(f"{flag} is for a pipeline. Add --pp 2 or more, or leave it out.")
        return None
    fixed = generators()[name][1] if name in generators() else 0
    chunks: int = given or fixed or (2 if name == "interleaved" else 1)
    fits = [1, 2] if name == "auto" else [fixed or chunks]
    if chunks not in fits:
        raise ConfigError(
            f"--chunks {chunks} must be {' or '.join(map(str, fits))} under --schedule {name}. "
            "The schedules interleaved, zero-bubble and gpipe take any number."
        )
    if args.encoder_pp and chunks > 1:
        raise ConfigError(
            f"--encoder-pp needs one stage on each rank, but --chunks or --schedule gives each "
            f"{chunks}. Use 1f1b, gpipe, zero-bubble or auto, without --chunks."
        )
    if args.pp * chunks > layers:
        raise ConfigError(
            f"--pp {args.pp} with {chunks} stages on each rank is more stages than the model's "
            f"num_layers={layers}. Lower --pp or --chunks, or choose another --schedule."
        )
    return chunks


def _machine(args: Namespace, fewest: int) -> tuple[str, int, int]:
    """Return the accelerator, the number of hosts, and the number of devices on each."""
    gpus = 0 if args.accelerator == "cpu" else torch.cuda.device_count()
    launcher, hosts, devices = launched_shape() or (None, 1, args.devices or gpus or fewest)
    if args.devices not in (None, devices):
        raise ConfigError(
            f"--devices {args.devices} differs from the {devices} ranks that {launcher} started "
            "on this host. Leave it out."
        )
    if (gpus or args.accelerator == "gpu") and devices > gpus:
        raise ConfigError(
            f"This host has {gpus} GPUs, and the run needs {devices}. "
            "Lower --devices, or add --accelerator cpu."
        )
    return "cuda" if gpus else "cpu", hosts, devices


def _default_micro_batch_size(share: int, pp: int) -> int:
    """The largest with which stages wait at most a fifth of the time: (pp-1) / (count + pp-1)."""
    return max((n for n in divisors(share) if share // n >= 4 * (pp - 1)), default=1)
