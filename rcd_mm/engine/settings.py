"""A config as flat text, to tell whether a run is still the run that it was."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any


def flat_settings(config: Mapping[str, Any], ignored: Collection[str] = ()) -> dict[str, str]:
    """Dotted keys, as `--cfg-options` takes them. A key in `ignored` is left out at any depth.

    >>> flat_settings({"steps": [{"size": (8, 8), "workers": 2}], "name": "a"}, ["workers"])
    {'steps.0.size': '[8, 8]', 'name': '"a"'}
    """

    def leaves(value: Any, name: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if not isinstance(value, Mapping):
            yield name, json.dumps(value, default=repr)
            return
        for key, item in value.items():
            if key not in ignored:
                yield from leaves(item, f"{name}.{key}".lstrip("."))

    return dict(leaves(config, ""))


def first_change(then: Mapping[str, str], now: Mapping[str, str]) -> tuple[str, str, str] | None:
    """A key whose value differs, with both values."""
    changes = ((key, then.get(key, "unset"), now.get(key, "unset")) for key in {**then, **now})
    return next((change for change in changes if change[1] != change[2]), None)
