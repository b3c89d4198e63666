"""Nothing that the reference of commands and JSON fields lists is without its meaning."""

from typer.main import get_command

from support import json_fields
from weightline_jobs.cli.commands import app


def test_every_command_argument_and_flag_has_help():
    group = get_command(app)
    for name, command in {"weightline": group, **group.commands}.items():
        assert command.help, name
        assert [each.name for each in command.params if not each.help] == [], name


def test_every_command_describes_its_json_and_every_field_has_a_meaning():
    shapes = json_fields.descriptions()
    fields = (each for call in shapes for each in json_fields.described(shapes[call], call))

    assert get_command(app).commands.keys() <= shapes.keys()
    assert [path for path, _, field in fields if not field.meaning] == []
