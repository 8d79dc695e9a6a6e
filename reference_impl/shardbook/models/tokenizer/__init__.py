"""A model's tokenizer, carried between Hugging Face and NeMo so that a text keeps its token ids."""

from shardbook.models.tokenizer.contents import Files, has_vocabulary, token_count, token_ids_differ
from shardbook.models.tokenizer.hf import hf_settings, with_valid_token_ids
from shardbook.models.tokenizer.nemo import files_of, nemo_section, packed, warn_if_absent

__all__ = [
    "Files",
    "files_of",
    "has_vocabulary",
    "hf_settings",
    "nemo_section",
    "packed",
    "token_count",
    "token_ids_differ",
    "warn_if_absent",
    "with_valid_token_ids",
]
