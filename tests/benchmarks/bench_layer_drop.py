"""Time a training step of a 12-layer GPT with and without progressive layer dropping at theta 0.5.

The two runs take their steps in turn, so a change in the machine's load reaches both alike.
"""

import argparse
import time
from collections import defaultdict

import torch

from shardbook.training import GPTConfig, ProgressiveLayerDrop, Trainer

LAYERS, THETA = 12, 0.5
CONFIG = GPTConfig(num_layers=LAYERS, hidden_size=128, ffn_hidden_size=384, sequence_length=128)
CLOCKS = {"wall": time.perf_counter, "CPU": time.process_time}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    torch.set_num_threads(1)

    schedule = ProgressiveLayerDrop(THETA, gamma=100)  # at its floor from step 1 on
    trainers = {
        "all blocks": Trainer(CONFIG, batch_size=8),
        "dropping": Trainer(CONFIG, batch_size=8, layer_drop=schedule),
    }
    for trainer in trainers.values():
        trainer.train(2)

    seconds, dropped = defaultdict(float), 0
    for _ in range(steps):
        for name, trainer in trainers.items():
            started = {clock: read() for clock, read in CLOCKS.items()}
            trainer.train(1)
            for clock, read in CLOCKS.items():
                seconds[name, clock] += read() - started[clock]
        dropped += sum(block.mlp.linear_fc2.weight.grad is None for block in trainers["dropping"].model.decoder.layers)

    print(f"{LAYERS} layers, theta {THETA}, {steps} steps of 8 x {CONFIG.sequence_length} tokens, one thread")
    print(
        f"blocks dropped: {(1 - THETA) * (LAYERS - 1) / (2 * LAYERS):.1%} expected, {dropped / steps / LAYERS:.1%} seen"
    )
    for clock in CLOCKS:
        plain, dropping = (1000 * seconds[name, clock] / steps for name in trainers)
        saving = 1 - dropping / plain
        print(f"{clock:>4} time per step: {plain:.0f} ms, {dropping:.0f} ms with dropping, {saving:.1%} less")


if __name__ == "__main__":
    main()
