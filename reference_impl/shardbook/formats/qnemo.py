"""A ``.qnemo``: a TensorRT-LLM checkpoint (config.json and rank files) and a tokenizer, in a folder or a gzip tar."""

import json
import re
from collections.abc import Mapping

from shardbook.checkpoint import Checkpoint, Dialect, Parallel, Rank
from shardbook.errors import CheckpointError, DamagedCheckpointError, some
from shardbook.formats import hf
from shardbook.formats.destination import Destination
from shardbook.formats.format import NONE, WHOLE, Format, Found, read_metadata, unfinished
from shardbook.formats.rank_files import as_parallel
from shardbook.formats.safetensors import read_tensors, write_tensors
from shardbook.formats.writing import WriteOptions
from shardbook.formats.yaml_config import read_yaml
from shardbook.storage.location import File, Location
from shardbook.storage.manifest import MANIFEST, Manifest
from shardbook.storage.output import Output
from shardbook.storage.sink import Sink
from shardbook.storage.tar import as_folder, tar_output

CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.yaml"
#: The fields of tokenizer_config.yaml that name a file, and Hugging Face's name for that file.
TOKENIZER_FILES = {"model": "tokenizer.model", "vocab_file": "vocab.json", "merge_file": "merges.txt"}
_RANK_FILE = re.compile(r"rank\d+\.safetensors")


def detect(location: Location) -> Found:
    folder = as_folder(location)
    names = folder.names() if folder is not None else []
    if not any(map(_RANK_FILE.fullmatch, names)):
        return (
            unfinished(f"{folder}/rank0.safetensors is missing.") if {CONFIG, TOKENIZER_CONFIG} <= set(names) else NONE
        )
    return WHOLE if CONFIG in names else unfinished(f"{folder}/{CONFIG} is missing.")


def read(location: Location) -> Checkpoint:
    folder = as_folder(location) or location
    manifest = Manifest.read(folder)
    config = read_metadata(manifest, folder, CONFIG).read_json()
    mapping = config.get("mapping") or {}
    parallel = as_parallel([mapping.get("tp_size"), mapping.get("pp_size")])
    ranks = {rank: [read_tensors((folder / rank_file(rank, parallel)).file())[0]] for rank in parallel.ranks()}

    own = {CONFIG, MANIFEST, *(rank_file(rank, parallel) for rank in ranks)}
    artifacts = folder.files(lambda name: name in own or "/." in f"/{name}", depth=2)
    if strays := [name for name in artifacts if _RANK_FILE.fullmatch(name)]:
        raise DamagedCheckpointError(f"{location} holds {some(strays)}, but {CONFIG} says {parallel}.")
    producer = config.get("producer") or {}
    writer = f"{producer.get('name', 'unknown')} {producer.get('version', '')}".strip()
    lost = [name for name in tokenizer_files(artifacts) if name not in artifacts]
    return Checkpoint(
        "qnemo",
        {},
        config=config,
        artifacts=artifacts,
        location=location,
        details={"writer": writer, "layout": str(parallel)},
        notes=manifest.notes,
        problems=tuple(f"{TOKENIZER_CONFIG} names {name!r}, which is missing." for name in lost),
        parallel=parallel,
        ranks=ranks,
    )


def rank_file(rank: Rank, parallel: Parallel) -> str:
    return f"rank{rank.pp * parallel.tp + rank.tp}.safetensors"


def tokenizer_files(artifacts: Mapping[str, File]) -> dict[str, str]:
    """The files that tokenizer_config.yaml names, each with its Hugging Face name."""
    section = read_yaml(artifacts[TOKENIZER_CONFIG]) if TOKENIZER_CONFIG in artifacts else {}
    return {str(section[field]): name for field, name in TOKENIZER_FILES.items() if section.get(field)}


def write(checkpoint: Checkpoint, destination: Destination, options: WriteOptions) -> None:
    """Write quantized tensors that have been split for their ranks."""
    if checkpoint.dialect is not Dialect.TENSORRT_LLM or not checkpoint.ranks:
        raise CheckpointError("A .qnemo holds quantized weights. Make one with `shardbook quantize`.")
    parallel = checkpoint.parallel
    mapping = {"world_size": parallel.tp * parallel.pp, "tp_size": parallel.tp, "pp_size": parallel.pp}
    config = json.dumps({**checkpoint.config, "mapping": mapping}, indent=4).encode()

    def fill(output: Output) -> None:
        ranks = sorted(checkpoint.ranks, key=lambda rank: (rank.pp, rank.tp))
        for rank in ranks if options.compress else options.team.share(ranks, lambda rank: 1):
            (pieces,) = checkpoint.ranks[rank]
            with output.create(rank_file(rank, parallel), sum(piece.nbytes for piece in pieces.values())) as sink:
                write_tensors(sink, pieces, options)
        if options.team.leads:
            for name, file in checkpoint.artifacts.items():
                output.copy(name, file)
            output.write_marker(CONFIG, config)

    def fill_archive(sink: Sink) -> None:
        with tar_output(sink, destination.target, checkpoint.notes, compress=True) as output:
            fill(output)

    if options.compress:
        destination.write_file(fill_archive)
    else:
        destination.write_folder(fill, CONFIG)


FORMAT = Format(
    "qnemo",
    detect,
    read,
    write,
    marker=CONFIG,
    owns=(re.escape(CONFIG), _RANK_FILE.pattern),
    extras=(r"tokenizer_config\.yaml|tokenizer\.(vocab|merge)_file|" + hf.EXTRAS[0], *hf.EXTRAS[1:]),
    dialect=Dialect.TENSORRT_LLM,
    is_export=True,
)
