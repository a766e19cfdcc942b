"""The README and docs/, taken apart: code blocks, links, and the commands that a block runs."""

import functools
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from e2e.harness.tools import REPO

PAGES = [REPO / "README.md", *sorted(REPO.glob("docs/**/*.md"))]
# A block's calls to these are noted, and commands.py says where each is then run.
NOTED = ("aiperf", "curl", "disagg", "docker", "git", "helm", "kubectl", "make", "pip", "pytest")
NOTED += ("claude", "flashinfer", "lm_eval", "python")
# These really run. A block can reach no other program.
REAL = ("cat", "cp", "mkdir", "openssl")
# What the pages tell a reader to set or have.
VARIABLES = {"REGISTRY": "registry", "CPU_WHEELS": "index", "MODEL": "some/model"}
VARIABLES |= {"TASKS": "some_task"}
_SAMPLES = REPO / "tests/cli/trtllm_samples"
FILES = {
    ".venv/bin/activate": "",
    "chat.yaml": (REPO / "examples/cpu.yaml").read_text(),
    "question.txt": "Hello",
    "disagg_config.yaml": (_SAMPLES / "orchestrator.yaml").read_text(),
    "recipe.yaml": "{model: {path: a/b}, backend: {trtllm_config: {prefill: {}, decode: {}}}}",
    "serve.sh": "vllm serve Qwen/Qwen3-32B \\\n  --tensor-parallel-size 2",
    "vllm.yaml": "max-model-len: 32768",
    "options.yaml": (_SAMPLES / "worker.yaml").read_text(),
    **dict.fromkeys(("prefill.yaml", "ctx.yml"), "max_num_tokens: 4096"),
    **dict.fromkeys(("decode.yaml", "gen.yml"), "max_batch_size: 64"),
}


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    text: str

    def __str__(self):
        return self.place


def name_of(page):
    return str(page.relative_to(REPO))


@functools.cache
def tokens_of(page):
    """Blocks, each followed by what is inside it."""
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def blocks_in(*languages):
    return [
        Block(f"{name_of(page)}:{token.map[0] + 1}", token.info, token.content)
        for page in PAGES
        for token in tokens_of(page)
        if token.type == "fence" and (token.info in languages or not languages)
    ]


def transcript_of(block):
    """Each command of a console block, in words, with what it prints."""
    found = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.text, re.MULTILINE)
    return [(shlex.split(line), output) for line, output in found]


def links_of(page):
    found = (token.attrGet("href") or token.attrGet("src") for token in tokens_of(page))
    return [link for link in found if link]


def anchors_of(page):
    tokens = tokens_of(page)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def calls_of(script, folder: Path):
    """Runs the script in bash, in `folder`. Gives the words of each call to a program in NOTED."""
    programs, notes = folder / ".programs", folder / ".calls"
    programs.mkdir()
    notes.touch()
    for name in REAL:
        (programs / name).symlink_to(shutil.which(name))
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # A call is one write, as some run in the background.
    prelude = [f"""note() {{ local IFS=$'\\1'; printf '%s\\0' "${{*//$'\\n'/ }}" >> {notes}; }}"""]
    for name in NOTED:
        prelude += [f'{at}{name}() {{ note {name} "$@"; }}' for at in ("", ".venv/bin/")]
    # A block may be a list of flags for the commands that take a spec.
    script = re.sub(r"^--set ", "disagg serve --set ", script, flags=re.MULTILINE)
    result = subprocess.run(
        [shutil.which("bash"), "--norc", "-euc", "\n".join([*prelude, script, "wait"])],
        cwd=folder,
        env={"PATH": str(programs), **VARIABLES},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"{result.stderr}\nIf a program is new, add it in {__file__}"
    return [call.split("\1") for call in notes.read_text().split("\0")[:-1]]
