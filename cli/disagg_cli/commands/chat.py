"""`disagg chat`: a streamed conversation in the terminal, or one answer to piped input."""

import contextlib
import sys
from typing import Any

import click

from disagg_api.text_files import decode_text
from disagg_cli import options
from disagg_cli.client import RouterClient, printable
from disagg_cli.failure import CommandError

MAX_INPUT_BYTES = 8 << 20
_HELP = "Ctrl-C stops an answer, /clear forgets the conversation, Ctrl-D or /exit leaves."


@click.command("chat")
@options.url
@click.option("--system", metavar="TEXT", help="A system message to start with.")
@click.option("--max-tokens", type=click.IntRange(min=1), help="The longest answer.")
@click.option("--temperature", type=click.FloatRange(min=0), help="0 gives the likeliest answer.")
def command(
    url: str, system: str | None, max_tokens: int | None, temperature: float | None
) -> None:
    """Chat with a deployment's model.

    Piped input is sent whole, as one message, and only the answer goes to stdout.
    """
    client = RouterClient(url)
    with client.expecting_a_router():
        model = str(client.get("/v1/models")["data"][0]["id"])
    fields = {"model": model, "max_tokens": max_tokens, "temperature": temperature, "stream": True}
    conversation = _Conversation(
        client, {key: value for key, value in fields.items() if value is not None}, system
    )
    if sys.stdin.isatty():
        _note(f"Chatting with {printable(model)}. {_HELP}")
        _converse(conversation)
    else:
        conversation.ask(_read_piped_input())


class _Conversation:
    def __init__(self, client: RouterClient, fields: dict[str, Any], system: str | None) -> None:
        self._client = client
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str) -> None:
        """Prints the answer as it comes. The history keeps whatever part of it was shown."""
        question = {"role": "user", "content": text}
        body = {**self._fields, "messages": [*self._opening, *self._turns, question]}
        answer, finish_reason = "", None
        try:
            with self._client.stream("/v1/chat/completions", body) as events:
                for choice in (choice for event in events for choice in event["choices"]):
                    piece = choice["delta"].get("content") or ""
                    answer += piece
                    finish_reason = choice.get("finish_reason")
                    click.echo(printable(piece), nl=False)
        finally:
            if answer:
                click.echo()
                self._turns += [question, {"role": "assistant", "content": answer}]
        if finish_reason == "length":
            _note("(the answer reached its token limit)")


def _converse(conversation: _Conversation) -> None:
    # Importing it gives `input` line editing and the up arrow.
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401
    while True:
        try:
            text = input("> ").strip()
            if text in ("/exit", "/quit"):
                return
            if text == "/clear":
                conversation.clear()
            elif text == "/help":
                _note(_HELP)
            elif text:
                conversation.ask(text)
        except EOFError:
            click.echo()
            return
        except KeyboardInterrupt:
            _note("(stopped; Ctrl-D leaves)")
        except CommandError as error:
            error.show()


def _read_piped_input() -> str:
    raw = sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)
    if len(raw) > MAX_INPUT_BYTES:
        raise CommandError(f"the input is over {MAX_INPUT_BYTES >> 20} MiB; send less")
    text = decode_text(raw).strip()
    if not text:
        raise CommandError("the input is empty; pipe a message in, or run this in a terminal")
    return text


def _note(text: str) -> None:
    click.secho(text, dim=True, err=True)
