"""What the tensors mean: the names, layouts and settings of models in Megatron and in Hugging Face."""

from shardbook.models.families import FAMILIES, GPT2, LLAMA, MISTRAL, MIXTRAL, QWEN2
from shardbook.models.parts import Fusion
from shardbook.models.table import Family, Field, Weight
from shardbook.models.tables import family

__all__ = [
    "FAMILIES",
    "GPT2",
    "LLAMA",
    "MISTRAL",
    "MIXTRAL",
    "QWEN2",
    "Family",
    "Field",
    "Fusion",
    "Weight",
    "family",
]
