"""What `ebm COMMAND --help` prints."""

import re
import textwrap

from ebm.catalog import CONFIGS

OPTIONS = """\
Hydra's options:
  -m, --multirun           run once for each combination of comma-separated values
  -c, --cfg job|hydra|all  print the settings and stop; also --resolve and --package KEY
  -i, --info [TOPIC]       print the defaults list, the search path or the plugins
  -cd, --config-dir DIR    add a folder of your own YAML files
  -cp, --config-path DIR   the folder of the primary config, such as a run's
  -cn, --config-name NAME  the primary config; `config` repeats the run in --config-path"""


def help_text(command: str) -> str:
    """The command's config, comments and all, with each group's choices and its default."""
    head, _, body = _text(command).rpartition("\n\n")
    parts = [body]
    for name, package, default in re.findall(r"- (?!_self_)(\w+)(?:@(\w+))?(?:: (\w+))?", head):
        if default:
            choices = "|".join(sorted(path.stem for path in (CONFIGS / name).glob("*.yaml")))
            parts.append(f"{name}={choices} (default {default})")
            name, package = f"{name}/{default}", name
        if default != "null":
            parts[-1] += "\n" + _settings_text(name, package)
        if default == "auto":
            for path in sorted((CONFIGS / package).glob("*.yaml")):
                if path.stem != "auto" and (
                    text := _settings_text(f"{package}/{path.stem}", package)
                ):
                    parts.append(f"With {package}={path.stem}:\n{text}")
    if command == "train":
        table = _text("data/table").split("table\n")[-1] + _text("_format")
        parts += [
            f"With data={n}:\n{_settings_text(f'data/{n}', 'data')}" for n in ("images", "mnist")
        ]
        parts.append(f"With data=table:\ndata:\n{textwrap.indent(table, '  ')}")
    return "\n".join([*parts, OPTIONS])


def _settings_text(name: str, package: str) -> str:
    text = re.sub(r"(?m)^_target_: (ebm.*\n|null )", "", _text(name))
    return f"{package}:\n{textwrap.indent(text, '  ')}" if package and text else text


def _text(name: str) -> str:
    return (CONFIGS / f"{name}.yaml").read_text(encoding="utf-8")
