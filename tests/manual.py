"""The manual's pages, and the commands and snippets in them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [
    str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def shell_lines(page):
    """The lines of a page's shell blocks, then the code in its sentences and tables."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    script = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [*script.splitlines(), *re.findall(r"`([^`]+)`", prose)]


def arguments_of(program, lines):
    """The arguments on each line that runs this program."""
    return [
        shlex.split(line.removeprefix(program).removesuffix("&"), comments=True)
        for line in lines
        if line.startswith(f"{program} ")
    ]


def commands(page, block=0):
    """The arguments of each `streamer` command in one shell block of a page."""
    return arguments_of("streamer", blocks(page, "sh")[block].splitlines())
