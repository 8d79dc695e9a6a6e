"""One table for each model family. Close relatives share a file."""

from shardbook.models.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from shardbook.models.families.falcon import FALCON
from shardbook.models.families.gemma import GEMMA
from shardbook.models.families.gemma2 import GEMMA2
from shardbook.models.families.gemma3 import GEMMA3
from shardbook.models.families.glm import GLM
from shardbook.models.families.glm4_moe import GLM4_MOE
from shardbook.models.families.gpt2 import GPT2
from shardbook.models.families.gpt_bigcode import GPT_BIGCODE
from shardbook.models.families.gpt_oss import GPT_OSS
from shardbook.models.families.llama import LLAMA, MISTRAL, QWEN2
from shardbook.models.families.mixtral import MIXTRAL
from shardbook.models.families.nemotron import NEMOTRON
from shardbook.models.families.olmoe import OLMOE
from shardbook.models.families.phi3 import PHI3
from shardbook.models.families.qwen3 import QWEN3
from shardbook.models.families.qwen_moe import QWEN2_MOE, QWEN3_MOE
from shardbook.models.families.starcoder2 import STARCODER2

__all__ = ["FAMILIES", "GPT2", "LLAMA", "MISTRAL", "MIXTRAL", "QWEN2"]

#: The families that can be converted. A Megatron model takes the first that can express its settings.
FAMILIES = [
    LLAMA,
    MISTRAL,
    QWEN2,
    MIXTRAL,
    GPT2,
    QWEN3,
    QWEN3_MOE,
    QWEN2_MOE,
    DEEPSEEK_V3,
    KIMI_K2,
    GLM4_MOE,
    GPT_OSS,
    OLMOE,
    GEMMA,
    GEMMA2,
    GEMMA3,
    STARCODER2,
    NEMOTRON,
    GPT_BIGCODE,
    FALCON,
    GLM,
    PHI3,
]
