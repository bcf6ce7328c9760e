"""The `gatewise` command. torch and the table readers load only once a command needs them."""

import atexit
import copy
import gc
import logging
import sys

import typer

from gatewise.cli.commands import app
from gatewise.cli.export import export
from gatewise.cli.listen import listen
from gatewise.cli.pages import inspect, lab
from gatewise.cli.terminal import NoticeHandler, say, write_utf8
from gatewise.errors import InputError
from gatewise.extras import MissingExtraError, naming_extras

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app.command()(listen)
app.command()(export)
app.command()(inspect)
app.command()(lab)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # Collecting among the modules' objects, as they load and at the end, is a fifth of a short command.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    write_utf8()
    log, handler = logging.getLogger("gatewise"), NoticeHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with naming_extras("tasks"):
            _app_for(sys.argv[1:] if arguments is None else arguments)(
                arguments, prog_name="gatewise", windows_expand_args=False
            )
    except (InputError, MissingExtraError) as error:
        _fail(str(error))
    except MemoryError:
        _fail("out of memory; use fewer rows or a smaller model")
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _app_for(arguments: list[str]) -> typer.Typer:
    """typer prepares every option of every command, and those of training are most of them."""
    if arguments[:1] not in (["predict"], ["evaluate"], ["generate"]):
        return app
    lean = copy.copy(app)
    lean.registered_groups = []
    return lean


def _fail(message: str) -> None:
    say(f"error: {message}", style="red")
    sys.exit(1)
