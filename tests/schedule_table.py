"""One cosine schedule in Megatron's terms and in NeMo's, as the guide translates it. Both must give RATES."""

BATCH, PEAK, MIDDLE = 8, 1.0, 3
MEGATRON = {"max_lr": PEAK, "min_lr": 0.2, "lr_warmup_steps": 16, "lr_decay_steps": 48, "lr_decay_style": "cosine"}
NEMO = {"min_lr": 0.2, "warmup_steps": 2, "max_steps": 7, "constant_steps": 1}
RATES = [0.0, 0.5, 1.0, 0.882843, 0.6, 0.317157, 0.2, 0.2, 0.2]
