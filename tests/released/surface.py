"""The public surface, a fact a line. `python -m tests.released.surface` adds new facts to surface.txt."""

import argparse
import inspect
import json
from pathlib import Path
from typing import Literal, get_args, get_origin

import rlsys
from rlsys import cli, objectives
from rlsys.config.algorithm import ADVANTAGES, OPTIONS_BY_CHOICE, PRESETS, SURROGATES
from rlsys.config.data import SourceConfig
from rlsys.config.options import leaves
from rlsys.config.schema import RewardConfig
from rlsys.examples import digits, gsm8k, recipes
from rlsys.kinds.world import rewards as frames
from rlsys.rewards import text

# Copied recipes and saved configs name these.
EXAMPLE_REWARDS = (digits.classifier, digits.judged, digits.variety, digits.reads_digit, gsm8k.boxed_number)
EXAMPLE_REWARDS += (digits.bold, digits.bold_classifier, digits.bold_judged)
FILE = Path(__file__).with_name("surface.txt")


def of_callable(name, function):
    yield name
    for at, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else at
        default = getattr(parameter.default, "__name__", repr(parameter.default))
        if parameter.name != "self":
            yield f"{name} {place} {parameter.name}" + f" = {default}" * (parameter.default is not parameter.empty)


def of_module(module):
    for attribute in module.__all__:
        value = getattr(module, attribute)
        name = f"{module.__name__}.{attribute}"
        is_class = inspect.isclass(value) and value is not rlsys.Config  # whose keys are listed
        made = is_class and not issubclass(value, Exception) and not getattr(value, "_is_protocol", False)
        yield from of_callable(name, value) if made or inspect.isfunction(value) else [name]
        for method, function in vars(value).items() if is_class else ():
            if inspect.isfunction(function) and not method.startswith("_") and function.__name__ == method:
                yield from of_callable(f"{name}.{method}", function)


def of_parser(name, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from of_parser(f"{name} {command}", inner)
        elif action.dest != "help":
            default = f" = {action.default}" * (action.default not in (None, argparse.SUPPRESS))
            yield from (f"{name} {flag}{default}" for flag in action.option_strings or [action.metavar])


def choices(annotation):
    kinds = (annotation, *get_args(annotation))
    return [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]


def facts():
    return {
        *of_module(rlsys),
        *of_module(objectives),
        *of_parser("$ rlsys", cli._parser()),
        *(f"key {key} = {value!r}" for key, _, value in leaves(rlsys.Config(rewards=[RewardConfig()]))),
        *(f"key {key} = {value!r}" for key, _, value in leaves(SourceConfig(), "data.train[0].")),
        *(f"key {key} may be {choice}" for key, spec, _ in leaves(rlsys.Config()) for choice in choices(spec.type)),
        *(f"preset {name}: {json.dumps(keys, sort_keys=True)}" for name, keys in PRESETS.items()),
        *(
            f"option {key} of {choice} = {value}"
            for (_, choice), options in OPTIONS_BY_CHOICE.items()
            for key, value in options.items()
        ),
        *(f"reward {name}" for name in text.BUILT_IN | frames.BUILT_IN),
        *(f"reward {reward.__module__}:{reward.__name__}" for reward in EXAMPLE_REWARDS),
        *(f"advantage {name}" for name in ADVANTAGES),
        *(f"surrogate {name}" for name in SURROGATES),
        *(f"recipe {name}" for name in recipes()),
    }


def released():
    return set(FILE.read_text().splitlines())


if __name__ == "__main__":
    FILE.write_text("".join(f"{fact}\n" for fact in sorted(facts() | released())))
