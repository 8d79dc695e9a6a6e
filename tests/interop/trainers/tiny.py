"""The models and data that the trainers share."""

import torch

STEPS, EVERY = 6, 2
TOKENS = torch.randint(16, (12, 4), generator=torch.Generator().manual_seed(0))
LLAMA = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
}


class Bigram(torch.nn.Module):
    """Two tensors only, because DCP spends more than a kilobyte on each item."""

    def __init__(self):
        super().__init__()
        self.tok_embeddings = torch.nn.Embedding(16, 8)
        self.lm_head = torch.nn.Linear(8, 16, bias=False)

    def forward(self, input_ids, labels):
        logits = self.lm_head(self.tok_embeddings(input_ids[:, :-1]))
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels[:, 1:].flatten())}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**LLAMA, architectures=["LlamaForCausalLM"]))


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({f"{number:x}": number for number in range(16)}, unk_token="0")
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="0", chat_template="{{ messages[0].content }}"
    )


def zero(stage, **options):
    """A DeepSpeed configuration that needs no compiler."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    buckets = {"reduce_bucket_size": 1024, "allgather_bucket_size": 1024}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, **buckets, **options}}
