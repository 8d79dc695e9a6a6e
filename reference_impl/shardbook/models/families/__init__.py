"""One table for each model family, each in a file of its own."""

from shardbook.models.families.deepseek_v3 import DEEPSEEK_V3
from shardbook.models.families.gpt2 import GPT2
from shardbook.models.families.llama import LLAMA, MISTRAL, QWEN2
from shardbook.models.families.mixtral import MIXTRAL

__all__ = ["DEEPSEEK_V3", "FAMILIES", "GPT2", "LLAMA", "MISTRAL", "MIXTRAL", "QWEN2"]

#: The families that can be converted. A Megatron model takes the first that can express its settings.
FAMILIES = [LLAMA, MISTRAL, QWEN2, MIXTRAL, GPT2, DEEPSEEK_V3]
