import pytest
from omegaconf import OmegaConf

from shardbook.errors import CheckpointError
from shardbook.formats.yaml_config import read_yaml, yaml_bytes
from shardbook.storage.location import MemoryFile

CONFIG = r"""
numbers: [1e-5, 1.0e-05, 1.5E3, -2e+2, 1_000, .5, 0x10, "1e-5", 1e, .inf]
date: 2024-07-01
unset: ???
words: [yes, off, null, ~, naïve, 16-mixed]
base: &base {size: 4, name: small}
merged: &merged {<<: *base, size: 8}
again: {<<: *merged, name: big}
model:
  hidden: ${base.size}
  twice: ${.hidden}
  label: ${base.name}-${ ..merged.size }-${words[2]}
  whole: ${base}
  through: ${model.whole.name}
  item: ${numbers.0}
  key: size
  nested: ${base.${.key}}
  escaped: \${base.size} and \\${base.size}
  braces: "{a} $5"
"""


def read(text, encoding="utf-8"):
    return read_yaml(MemoryFile("config.yaml", text.encode(encoding) if isinstance(text, str) else text))


def omegaconf(text):
    return OmegaConf.to_container(OmegaConf.create(text), resolve=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_reads_as_omegaconf_does(encoding, newline):
    assert read(CONFIG.replace("\n", newline), encoding) == omegaconf(CONFIG)


def test_omegaconf_reads_back_what_we_write():
    config = omegaconf(CONFIG) | {"text": r"${oc.env:HOME} \${x}"}
    assert omegaconf(yaml_bytes(config).decode()) == config == read(yaml_bytes(config))


def test_resolvers_and_outside_references_stay_text(monkeypatch):
    monkeypatch.setenv("SECRET", "value")
    config = {"a": "${oc.env:SECRET}", "b": "x${trainer.precision}", "c": "${open", "d": "${...a}"}
    assert read("\n".join(f"{key}: {value}" for key, value in config.items())) == config


def doubling(first, template):
    return "\n".join([first, *(template.format(n=n + 1, m=n) for n in range(40))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (doubling("a0: &a0 [x]", "a{n}: &a{n} [*a{m}, *a{m}]"), "aliases expanded.*past the limit"),
        (doubling("a0: " + "x" * 100_000, "a{n}: ${{a{m}}}${{a{m}}}"), "references expanded.*past the limit"),
        ("a: " + "[" * 100_000, "nesting depth"),
        ("a: ${b}\nb: ${a}", "circle"),
        ("a: &a [*a]", "circle"),
        ("a: 1\na: 2", "'a' appears twice, again on line 2"),
        ("a: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("- a", "holds a list"),
    ],
    ids=range(8),
)
def test_refusals(text, message):
    with pytest.raises(CheckpointError, match=message):
        read(text)
