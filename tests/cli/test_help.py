"""The manual's reference is generated from each command's help."""

import pytest

from rcd_mm_commands import COMMANDS
from rcd_runtime.cli import command_parser


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_explained_by_more_than_its_default(name):
    parser = command_parser(name, COMMANDS[name])
    words = {action.dest: (action.help or "").partition("default:")[0].split() for action in parser._actions}
    assert [option for option in words if len(words[option]) < 3] in ([], ["local_rank"])
    assert parser.format_help().startswith(f"usage: rcd {name}")
