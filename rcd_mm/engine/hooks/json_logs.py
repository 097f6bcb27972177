"""The hook that makes a run's JSON logs readable by MMPretrain's `analyze_logs.py`."""

import json
from pathlib import Path

from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from rcd_runtime.utils.files import write_text


@HOOKS.register_module()
class PadLogsHook(Hook):
    """Gives each line of the JSON logs, once a run ends, the keys of the others of its kind, with the value null.

    Each stage has its own loss terms, and a test other metrics than a validation, but `analyze_logs.py` reads a key
    from every line. It takes no arguments.
    """

    @master_only
    def after_run(self, runner: Runner) -> None:
        for path in Path(runner.log_dir).glob("vis_data/*.json"):
            lines = list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))
            # That script, too, knows a line of training by its rate.
            blank: dict[bool, dict[str, None]] = {True: {}, False: {}}
            for line in lines:
                blank["lr" in line] |= dict.fromkeys(line)
            write_text(path, "".join(json.dumps(blank["lr" in line] | line) + "\n" for line in lines))
