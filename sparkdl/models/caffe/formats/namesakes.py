"""Tells apart layers that have the same name, which Caffe allows."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class LayerIdentity:
    """A layer's name and tops, by which a net's layers are matched with a model's."""

    name: str
    tops: tuple[str, ...] = ()


def distinct_names(names: Sequence[str]) -> list[str]:
    """The first layer of each name keeps it, and the others become NAME#2, NAME#3 and so on."""
    taken = set(names)
    last_number: dict[str, int] = {}
    distinct = []
    for name in names:
        if name not in last_number:
            last_number[name] = 1
            distinct.append(name)
            continue
        number = last_number[name] + 1
        while f"{name}#{number}" in taken:
            number += 1
        last_number[name] = number
        distinct.append(f"{name}#{number}")
    return distinct


def has_duplicate_names(identities: Mapping[str, LayerIdentity]) -> bool:
    return any(key != identity.name for key, identity in identities.items())


def serialize_identities(identities: Mapping[str, LayerIdentity]) -> str:
    """Returns JSON, for the formats that keep each layer's weights under its distinct name."""
    return json.dumps([[key, each.name, each.tops] for key, each in identities.items()])


def parse_identities(text: str | bytes) -> dict[str, LayerIdentity]:
    return {key: LayerIdentity(name, tuple(tops)) for key, name, tops in json.loads(text)}


def match_layers(
    targets: Mapping[str, LayerIdentity], sources: Mapping[str, LayerIdentity]
) -> dict[str, str]:
    """Maps each target layer to the source layer of the same name that gives it weights.

    Both mappings are in the order of their nets, and their keys are distinct names. Among layers of
    one name, those that have the same tops are matched first. A target with no source is left out.
    """
    matched = _match_equal(targets, sources)
    used = set(matched.values())
    other_targets = {
        key: LayerIdentity(each.name) for key, each in targets.items() if key not in matched
    }
    other_sources = {
        key: LayerIdentity(each.name) for key, each in sources.items() if key not in used
    }
    return matched | _match_equal(other_targets, other_sources)


def _match_equal(
    targets: Mapping[str, LayerIdentity], sources: Mapping[str, LayerIdentity]
) -> dict[str, str]:
    source_groups = _group(sources)
    matched: dict[str, str] = {}
    for identity, keys in _group(targets).items():
        candidates = source_groups.get(identity, [])
        if len(keys) == 1:
            # Caffe loads each source in turn into the one target, so the last one stays.
            candidates = candidates[-1:]
        matched.update(zip(keys, candidates, strict=False))
    return matched


def _group(layers: Mapping[str, LayerIdentity]) -> dict[LayerIdentity, list[str]]:
    groups = defaultdict(list)
    for key, identity in layers.items():
        groups[identity].append(key)
    return groups
