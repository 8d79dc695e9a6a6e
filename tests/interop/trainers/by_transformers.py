"""transformers' Trainer, in each way that it saves."""

from functools import partial

import peft
import tiny
from accelerate import DistributedType, PartialState
from transformers import Trainer, TrainingArguments

WRITER = ["transformers", "accelerate"]
DATA = [{"input_ids": row, "labels": row} for row in tiny.TOKENS]
AS_GPUS = "accelerate is told that the CPU ranks are GPUs, since it shards only there. The Trainer does the rest."


def trainer(name, model=tiny.llama, parts=None, **options):
    settings = {"max_steps": tiny.STEPS, "save_steps": tiny.EVERY, "logging_steps": 1, "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "dataloader_pin_memory": False, "use_cpu": True}
    arguments = TrainingArguments(name, report_to="none", disable_tqdm=True, **settings | options)
    return Trainer(model(), arguments, train_dataset=DATA, **parts or {})


def train(name, **options):
    trainer(name, **options).train()


def with_best(name):
    # The highest loss counts as best, so that the best save is not also the newest.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    parts = {"eval_dataset": DATA, "processing_class": tiny.tokenizer()}
    run = trainer(name, parts=parts, eval_strategy="steps", eval_steps=tiny.EVERY, **best)
    run.train()
    run.save_model()
    run.save_state()


def lora():
    return peft.get_peft_model(tiny.llama(), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))


def as_gpus(name, **options):
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda self: setattr(self, "device", self.default_device)
    train(name, use_cpu=False, **options)


def deepspeed(name, stage, **options):
    as_gpus(name, deepspeed=tiny.zero(stage, **options))


def fsdp(name, kind, **options):
    as_gpus(name, fsdp=True, fsdp_config={"version": 2, "state_dict_type": kind}, **options)


def sharded(holds, *packages):
    return {"holds": holds, "imitated": [AS_GPUS], "with": packages}


SAMPLES = {
    "trainer": (0, with_best, {"holds": "A tokenizer, a best save, and save_model() and save_state() in the root"}),
    "trainer_only_model": (0, partial(train, save_only_model=True), {"holds": "save_only_model=True"}),
    "trainer_lora": (0, partial(train, model=lora), {"holds": "A LoRA adapter", "with": ["peft"]}),
    "trainer_module": (0, partial(train, model=tiny.Bigram), {"holds": "A module that is no PreTrainedModel"}),
    "trainer_ddp": (2, train, {"holds": "DistributedDataParallel"}),
    "trainer_zero2": (2, partial(deepspeed, stage=2), sharded("ZeRO-2", "deepspeed")),
    "trainer_zero3": (2, partial(deepspeed, stage=3), sharded("ZeRO-3, weights not gathered", "deepspeed")),
    "trainer_fsdp_full": (2, partial(fsdp, kind="FULL_STATE_DICT"), sharded("FSDP2, FULL_STATE_DICT")),
    "trainer_fsdp_sharded": (
        2,
        partial(fsdp, kind="SHARDED_STATE_DICT", model=tiny.Bigram),
        sharded("FSDP2, SHARDED_STATE_DICT"),
    ),
}
