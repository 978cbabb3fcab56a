"""What the fork server imports once, so that each rank starts in milliseconds."""

import gc

import lightning  # noqa: F401
import torch._dynamo  # noqa: F401  (every optimizer imports it)
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import megapar.distributed  # noqa: F401  (registers "megapar")
import tests.support.strict  # noqa: F401  (registers "strict")

gc.freeze()
