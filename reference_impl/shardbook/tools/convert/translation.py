"""From an opened checkpoint to the one that a format's writer needs: decode, encode, and drop what does not fit.

Every step is lazy, and enters what it does not simply copy in the request's ledger.
"""

from dataclasses import replace

import torch

from shardbook.checkpoint import Checkpoint, Dialect
from shardbook.errors import CheckpointError
from shardbook.formats import hf
from shardbook.formats.format import Format, Holds
from shardbook.models import adapters
from shardbook.models.dialects import ENCODERS, decode, trainer
from shardbook.models.dialects.hf import has_hf_names
from shardbook.models.hf_config import with_defaults
from shardbook.models.hf_names import with_common_tensors
from shardbook.models.keys import is_gpt
from shardbook.models.ledger import Ledger
from shardbook.models.model import Request, weights_only
from shardbook.objects import Objects
from shardbook.storage.location import PathLike
from shardbook.tools.convert.given_config import Config, account_for_config, read_config, with_scheme
from shardbook.tools.convert.values import cast, real_values


def translated(source: Checkpoint, target: Format, request: Request) -> Checkpoint:
    """The checkpoint to hand to the writer of `target`."""
    if target.dialect is Dialect.PEFT:
        return cast(adapters.as_peft(source, request), request)
    is_adapter = adapters.is_adapter(source)
    if is_adapter and target.dialect in (Dialect.HF, Dialect.MEGATRON_LM, Dialect.TORCHTITAN):
        raise CheckpointError(
            f"{source.location} holds an adapter without its model. Merge the two with `shardbook convert BASE DST "
            "--adapter ADAPTER`, or convert the adapter --to peft."
        )
    encoder = ENCODERS.get(target.dialect)
    keeps_codes = not (request.dtype or _needs_real_values(source, target, request))
    if keeps_codes and target.dialect is Dialect.HF:
        request = with_scheme(source, request)
    account_for_config(source, request)
    if not keeps_codes:
        source = real_values(source, request)
    needs_model = encoder is not None and not is_adapter and encoder.needs_model(source, request)
    if needs_model or Holds.STATE not in target.holds:
        source = with_common_tensors(source)
    source = cast(source, request)
    if source.has_unread_optimizer:
        request.ledger.drop(["optimizer"], "optimizer state in per-rank files, which does not name its weights")

    if encoder and needs_model:  # the names must change
        source = weights_only(source, encoder.NOUN, request.ledger, keep_extra_state=is_gpt(source.tensors))
        source = encoder.encode(decode(source, request), source, request)
    elif encoder:  # the names already suit the target, or nothing better is known
        source = encoder.carry(source, request)
    if target.dialect is Dialect.MEGATRON:
        trainer.advise_on_bare(source, request.ledger)
    return _what_fits(source, target, request.ledger)


def _needs_real_values(source: Checkpoint, target: Format, request: Request) -> bool:
    """Quantized codes mean something only beside their scales, under the names that their runtime knows."""
    if source.dialect is Dialect.TENSORRT_LLM:
        return target.dialect is not None or Holds.CODES not in target.holds
    return Holds.CODES not in target.holds and has_hf_names(source, request)


def _what_fits(source: Checkpoint, target: Format, ledger: Ledger) -> Checkpoint:
    """The checkpoint less what the format cannot hold."""
    only = "all but the tensors" if not target.holds & ~Holds.CODES else "state or settings"
    reason = f"{only}, since {target.name} holds nothing else"
    if Holds.STATE not in target.holds:
        ledger.drop([*source.objects, *source.common], reason)
        source = replace(source, objects=Objects(), common={})
    if Holds.CONFIG not in target.holds:
        ledger.drop(["the config"] * bool(source.config), reason)
        source = replace(source, config={})
    return source if Holds.FILES in target.holds else replace(source, artifacts={})


def as_hf(
    source: Checkpoint,
    config: Config = None,
    tokenizer: PathLike | None = None,
    dtype: torch.dtype | None = None,
    ledger: Ledger | None = None,
) -> Checkpoint:
    """Any model as real values under Hugging Face's names, with a whole config.json and the tokenizer's files."""
    request = Request(ledger or Ledger(), read_config(config), tokenizer, dtype, is_written=False)
    model = translated(source, hf.FORMAT._replace(holds=Holds.CONFIG | Holds.FILES), request)
    return replace(model, config=with_defaults(model.config))
