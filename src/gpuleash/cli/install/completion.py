"""Completion for bash and zsh."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from gpuleash.cli.install import layout
from gpuleash.cli.install.grammar import Argument, Command

BASH_OFFERS = {"DIR": "-d", "FILE": "-f", "COMMAND": "-c", "USER": "-u"}
ZSH_OFFERS = {"DIR": "_files -/", "FILE": "_files", "USER": "_users"}
BASH = """\
# Completion of gpuleash for bash.
_gpuleash() {{
    local word=$2 before=$3 command= offer=()
    ((COMP_CWORD > 1)) && command=${{COMP_WORDS[1]}}
    # bash splits --prefix=/opt into three words.
    [[ $before == = ]] && before=${{COMP_WORDS[COMP_CWORD - 2]}}
    case $command:$before:$word in
{cases}
    esac
    [[ ${{offer[0]-}} == -[df] ]] && compopt -o filenames 2>/dev/null
    COMPREPLY=()
    ((${{#offer[@]}} == 0)) || mapfile -t COMPREPLY < <(compgen "${{offer[@]}}" -- "$word")
}}
complete -F _gpuleash gpuleash
"""
ZSH = """\
#compdef gpuleash
local context state state_descr line
local -A opt_args
local -a summaries=(
    {summaries}
)
_arguments {options} '1:command:{{_describe command summaries}}' '*::argument:->below' && return
[[ $state == below ]] || return
case $words[1] in
{cases}
esac
"""


def scripts(commands: list[Command]) -> dict[Path, bytes]:
    """By their paths under the prefix."""
    program, *below = commands
    bash = [f"    :*) offer=(-W {shlex.quote(' '.join([*(c.name for c in below), *_flags(program)]))}) ;;"]
    bash += [f"    {pattern}) offer=({offer}) ;;" for command in below for pattern, offer in _bash_cases(command)]
    zsh = ZSH.format(
        summaries="\n    ".join(shlex.quote(f"{command.name}:{command.summary}") for command in below),
        options=_zsh_specs(program),
        cases="\n".join(f"{command.name}) _arguments -S {_zsh_specs(command)} ;;" for command in below),
    )
    return {layout.BASH_COMPLETION: BASH.format(cases="\n".join(bash)).encode(), layout.ZSH_COMPLETION: zsh.encode()}


def _flags(command: Command) -> list[str]:
    return [flag for argument in command.arguments for flag in argument.flags if flag.startswith("--")]


def _bash_cases(command: Command) -> Iterator[tuple[str, str]]:
    """Patterns for COMMAND:PREVIOUS WORD:WORD, each with the options of compgen."""
    name, flags = command.name, f"-W {shlex.quote(' '.join(_flags(command)))}"
    positional = next((argument for argument in command.arguments if not argument.flags), None)
    for argument in command.arguments:
        for flag in argument.flags if argument.value else ():
            yield f"{name}:{flag}:*", _bash_offer(argument)
    yield f"{name}:*:-*", flags
    if positional and positional.value == "COMMAND":
        yield f"{name}:{name}:* | {name}:--:*", _bash_offer(positional)
        yield f"{name}:*", BASH_OFFERS["FILE"]
    else:
        yield f"{name}:*", _bash_offer(positional) if positional else flags


def _bash_offer(argument: Argument) -> str:
    return f"-W {shlex.quote(' '.join(argument.choices))}" if argument.choices else BASH_OFFERS.get(argument.value, "")


def _zsh_specs(command: Command) -> str:
    specs = []
    for argument in command.arguments:
        offer = f"({' '.join(argument.choices)})" if argument.choices else ZSH_OFFERS.get(argument.value, " ")
        value = f":{argument.value}:{offer}" if argument.value else ""
        meaning = re.sub(r"[][:\\]", r"\\\g<0>", argument.help)
        specs += [f"{flag}{'=' * bool(value)}[{meaning}]{value}" for flag in argument.flags]
        if not argument.flags:
            specs.append("*:::command:_normal" if argument.value == "COMMAND" else f"*{value}")
    return " ".join(map(shlex.quote, specs))
