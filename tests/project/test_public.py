"""Whatever a release made public stays. After adding a name, run this file to add it to the list."""

import dataclasses
import inspect
import json
from pathlib import Path

import click

import ulpscope as us
from ulpscope._ui.cli import main

LIST = Path(__file__).parents[1] / "stored" / "public.json"


def arguments(function):
    """Those that can be given by position carry their place."""
    found = list(inspect.signature(function).parameters.values())
    return [
        f"{i}:" * (each.kind == each.POSITIONAL_OR_KEYWORD) + str(each.replace(annotation=each.empty))
        for i, each in enumerate(found)
    ]


def commands(command, path):
    yield (
        path,
        sorted(name for each in command.params if isinstance(each, click.Option) for name in each.opts),
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def surface():
    found = dict(commands(main, "ulpscope"))
    for prefix, module in (("", us), ("plots.", us.plots)):
        for name in module.__all__:
            if not inspect.isclass(item := getattr(module, name)):
                found[prefix + name] = arguments(item)
            elif not issubclass(item, Exception):
                fields = [field.name for field in dataclasses.fields(item)]
                found[name] = sorted(each for each in {*fields, *dir(item)} if each[0] != "_")
                for method in (each for each in found[name] if inspect.isfunction(getattr(item, each, None))):
                    found[f"{name}.{method}"] = arguments(getattr(item, method))
            else:
                found[name] = [base.__name__ for base in item.__bases__]
    return found


def test_nothing_public_is_lost_or_added_by_accident():
    assert surface() == json.loads(LIST.read_text())


def test_the_package_shows_only_public_names():
    assert [name for name in dir(us) if name[0] != "_"] == us.__all__


if __name__ == "__main__":
    now, before = surface(), json.loads(LIST.read_text())
    if lost := [
        (name, item) for name, items in before.items() for item in items if item not in now.get(name, ())
    ]:
        raise SystemExit(f"Programs depend on these: {lost}")
    LIST.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(now[name])}" for name in now) + "\n}\n"
    )
