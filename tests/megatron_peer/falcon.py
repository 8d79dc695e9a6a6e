"""A GPTModel made of NeMo 1's own Falcon layers. Of NeMo, only the two files that define them are run."""

import importlib
import importlib.metadata
import sys

import jobs
import placeholders

PACKAGE = "nemo.collections.nlp.models.language_modeling.megatron.falcon"


def _layer_spec():
    placeholders.add(PACKAGE, "nemo.collections.nlp.modules.common.megatron.utils", "nemo")
    folder = importlib.metadata.distribution("nemo_toolkit").locate_file(PACKAGE.replace(".", "/"))
    sys.modules[PACKAGE].__path__ = [str(folder)]
    return importlib.import_module(f"{PACKAGE}.falcon_spec").get_falcon_layer_spec()


def logits(path, hf, input_ids, prefix, options):
    return jobs.logits(path, hf, input_ids, prefix, options | {"spec": _layer_spec()})
