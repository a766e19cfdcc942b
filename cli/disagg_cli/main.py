"""The `disagg` command. A subcommand is imported only when it runs, so help is instant."""

import difflib
import importlib
import keyword
import logging
import os
import signal
from typing import Any

import click

from disagg_api import __version__
from disagg_api.errors import ConfigError, DownloadError
from disagg_cli.failure import EXIT_CONFIG, CommandError

# Each is a module in `disagg_cli.commands` that exports `command`.
COMMANDS = {
    "serve": "Run a whole deployment on this machine.",
    "check": "Validate a spec, and say whether its model fits.",
    "status": "Show a deployment's workers.",
    "chat": "Chat with a deployment's model.",
    "bench": "Measure any OpenAI server under load.",
    "import": "Print a DisaggDeployment for vLLM's or TensorRT-LLM's settings.",
    "vllm": "Run `vllm serve`, with its own arguments.",
    "trtllm-serve": "Run TensorRT-LLM's launch commands, with their own arguments.",
    "worker": "Run one prefill or decode worker.",
    "router": "Run one router.",
    "operator": "Run the Kubernetes operator.",
    "render": "Print the Kubernetes objects that the operator would make.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if not ctx.resilient_parsing and (
                near := difflib.get_close_matches(cmd_name, COMMANDS)
            ):
                ctx.fail(f"no such command {cmd_name!r}; did you mean `disagg {near[0]}`?")
            return None
        module = cmd_name.replace("-", "_") + "_" * keyword.iskeyword(cmd_name)
        command: click.Command = importlib.import_module(f"disagg_cli.commands.{module}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        if os.getpid() == 1:
            # A container's first process never gets a signal that it has no handler for, and a
            # command sets its own only after seconds of imports. Until then nothing needs a drain.
            signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            raise CommandError(str(error), EXIT_CONFIG) from None
        except DownloadError as error:
            raise CommandError(str(error)) from None


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="disagg")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="DISAGG_LOG_LEVEL",
    show_default=True,
    show_envvar=True,
    help="The least severe messages to log.",
)
def main(log_level: str) -> None:
    """LLM serving with prefill and decode on separate workers."""
    logging.basicConfig(
        level=log_level.upper(), format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    # gRPC would print a line of its own whenever a peer shuts down.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # The hub's HTTP client logs each request at the info level.
    for name in ("httpx", "httpx2"):
        logging.getLogger(name).setLevel(logging.WARNING)
