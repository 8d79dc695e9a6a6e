"""We know what every setting of the real Megatron does, so that a default run converts with nothing to report."""

import pytest

from real_megatron import megatron
from shardbook.models import known_settings

SOURCES = ["arguments", "TransformerConfig", "MLATransformerConfig"]


def list_defaults():
    import argparse
    import dataclasses
    import typing

    import typing_extensions

    typing.override = typing_extensions.override  # the trainer expects Python 3.12
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig
    from megatron.training.arguments import add_megatron_arguments

    def default(field):
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        return None if field.default is dataclasses.MISSING else field.default

    def plain(value):
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value if type(value) in (type(None), bool, int, float, str) else repr(value)

    parser = add_megatron_arguments(argparse.ArgumentParser())
    found = {"arguments": vars(parser.parse_args([]))}
    for config in (TransformerConfig, MLATransformerConfig):
        found[config.__name__] = {field.name: default(field) for field in dataclasses.fields(config)}
    return {source: {name: plain(value) for name, value in fields.items()} for source, fields in found.items()}


@pytest.fixture(scope="module")
def defaults():
    return megatron().run(list_defaults, 1)[0]


@pytest.mark.parametrize("source", SOURCES)
def test_every_setting_is_classified(defaults, source):
    assert len(defaults[source]) > 200
    assert known_settings.unclassified(defaults[source]) == [], "Read what these do, and add to known_settings.toml."


@pytest.mark.parametrize("source", SOURCES)
def test_every_default_is_neutral(defaults, source):
    neutral = known_settings.CHANGES | known_settings.UNCLEAR
    judged = {name: value for name, value in defaults[source].items() if name in neutral}
    assert "moe_router_load_balancing_type" in judged
    assert {name: value for name, value in judged.items() if value not in [None, *neutral[name]]} == {}
