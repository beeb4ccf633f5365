"""Reading the manual's examples, so that tests run what users are told to."""

import re
import shlex
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
RELEASED_STUDY = REPOSITORY / "tests" / "adoption" / "released" / "study-0.3.0.tar.xz"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def section(page, heading):
    """From the heading that starts with these words to the next one of its level."""
    text = (REPOSITORY / "docs" / page).read_text(encoding="utf-8")
    return next(part for part in text.split("\n## ") if part.startswith(heading))


def blocks(text, *languages):
    return [body for language, body in FENCED.findall(text) if language in languages]


def shell_lines(text):
    return [line for body in blocks(text, "sh", "") for line in body.replace("\\\n", "").splitlines()]


def write_files(text, folder):
    """Saves each block that starts with a comment with a file's name, after Hydra's `# @package` line if it has one."""
    for body in blocks(text, "python", "yaml"):
        path = folder / re.match(r"(?:# @package .*\n)?# (\S+)\n", body)[1]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(body, encoding="utf-8")


def lobule_arguments(line):
    """None for a line that runs another program."""
    command = re.match(r"\s*(?:[A-Z_]+=\S+ +)*(lobule|python train\.py)( .*|$)", line)
    return command and ["train"] * (command[1] != "lobule") + shlex.split(command[2], comments=True)
