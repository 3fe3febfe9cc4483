"""The entry point: registers the subcommands, and prints a user's error as one line."""

import sys
import warnings
from collections.abc import Sequence

import typer

from charm_cli._base.errors import UsageError
from charm_cli._base.output import harmless, say
from charm_cli.bench.command import app as bench
from charm_cli.doctor.command import doctor
from charm_cli.evaluate.command import evaluate
from charm_cli.export.command import export
from charm_cli.generate.command import generate
from charm_cli.plan.command import plan
from charm_cli.switch.command import switch
from charm_cli.train.command import train

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(train)
app.command()(evaluate)
app.command()(generate)
app.command()(export)
app.add_typer(bench, name="bench")
app.command()(plan)
app.command()(switch)
app.command()(doctor)


@app.callback()
def about() -> None:
    """Sequence-sharded attention and tensor-parallel matmuls for JAX."""


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and gives its exit status."""
    try:
        # A command that has to run itself again finds its arguments in its context's `obj`.
        status = app(
            list(arguments) or ["--help"],
            prog_name="charm-jax",
            standalone_mode=False,
            obj=arguments,
        )
    except UsageError as mistake:
        return _refuse(str(mistake))
    except Exception as error:
        # Typer's usage errors come from click or from its own copy of it, by version.
        if not hasattr(error, "format_message"):
            raise
        return _refuse(f"{error.format_message().rstrip('.')}; see --help")
    return int(status or 0)


def _refuse(message: str) -> int:
    say(" ".join(["error:", *message.split()]))
    return 2


def main() -> None:
    usual = warnings.formatwarning

    def formatted(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        line: str | None = None,
    ) -> str:
        """Prints the library's own warnings without a file and line, which mean nothing here."""
        ours = category.__module__.startswith("charm_jax")
        text = f"warning: {message}\n" if ours else usual(message, category, filename, lineno, line)
        return harmless(text)

    warnings.formatwarning = formatted
    sys.exit(run(sys.argv[1:]))
