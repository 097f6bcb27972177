from tests.apis.commands import rcd
from tests.tiny import tiny_config


def bench(folder, photos, text, *flags, command=rcd):
    """Run a plan with this text on a tiny config, into `folder/out`."""
    folder.mkdir(exist_ok=True)
    tiny_config(photos, "unused", "plain", frozen=True).dump(folder / "mine.py")
    (folder / "plan.py").write_text(f'configs = "mine.py"\n{text}')
    return command("bench", folder / "plan.py", "--out", folder / "out", *flags)
