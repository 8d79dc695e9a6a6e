"""One program as a whole process, in its own environment: python contestants.py PROGRAM ARGUMENT...

The last line printed has the times at which its imports and its work ended, the CPU seconds between them, and its
peak resident MiB. With no arguments a program only imports.
"""

import json
import re
import sys
import time
from pathlib import Path

report = {}


def imported():
    report.update(imported=time.monotonic(), cpu=time.process_time())
    if not sys.argv[1:]:
        sys.exit()


def mebibytes(field, process="self"):
    """From /proc. A child's `ru_maxrss` would not do: it is never below that of its parent."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def shardbook(*arguments):
    from shardbook.cli import main as cli

    def run(*args):  # the command has imported its tool by now
        imported()
        return real_run(*args)

    real_run, cli.run = cli.run, run
    cli.main(None if arguments else ["average"])


def bridge(*arguments):
    sys.path.insert(0, str(Path(__file__).parents[1] / "megatron_peer"))
    import cpu

    cpu.prepare()
    import engine  # noqa: F401, I001  it must come before Megatron
    import bridge
    import torch.distributed as dist

    imported()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    {"import": bridge.import_model, "export": bridge.export_model}[arguments[0]](*arguments[1:])


def peft(*arguments):
    from peft import PeftModel
    from transformers import LlamaForCausalLM

    imported()
    base, adapter, output = arguments
    model = PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(base, dtype="auto"), adapter)
    model.merge_and_unload().save_pretrained(output)


def mergekit(*arguments):
    from mergekit.scripts.run_yaml import main  # this is mergekit-yaml

    imported()
    main(arguments)


if __name__ == "__main__":
    try:
        globals()[sys.argv.pop(1)](*sys.argv[1:])
    finally:
        report.update(done=time.monotonic(), cpu=time.process_time() - report.get("cpu", 0))
        print("\n" + json.dumps(report | {"mebibytes": mebibytes("VmHWM")}))
