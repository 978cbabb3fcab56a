"""What the fork server imports once, so that each rank starts in milliseconds."""

import gc

import lightning  # noqa: F401
import pytest  # noqa: F401  (every test module imports it)
import torch._dynamo  # noqa: F401  (every optimizer imports it)
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import megapar.distributed
import megapar.lightning
import megapar.llm  # noqa: F401

gc.freeze()
