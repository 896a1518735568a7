"""Turns what each release has into what changed from one release to the next."""

import json
import lzma
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from scripts.releases import flags, names
from scripts.releases.names import Module, ModuleReader
from scripts.releases.source import Wheel

Facts = dict[str, Any]

# Kernels and the diffusion runtime hold half of all modules, and a server's clients import none of them.
UNLISTED = ("sglang.kernels", "sglang.jit_kernel", "sglang.multimodal_gen")
_MOST_OF_A_MODULE = 0.6


class Changes:
    """Takes the releases in order, and notes each fact at the release in which it changes."""

    def __init__(self, reader: ModuleReader) -> None:
        self.data: Facts = defaultdict(dict, releases=[], unlisted=UNLISTED)
        self._reader = reader
        self._before: dict[str, Facts] = defaultdict(dict)
        self._modules: dict[str, Module] = {}
        self._importable: dict[str, set[str]] = defaultdict(set)  # What each module has ever offered.
        self._missing: dict[str, set[str]] = defaultdict(set)
        self._descriptions: dict[str, str] = {}

    def add(self, release: str, path: Path) -> None:
        wheel = Wheel(path)
        listed = sorted(wheel.files.keys() - wheel.under(*UNLISTED))
        modules = {name: self._reader.read(wheel, name) for name in listed}
        # A folder with no __init__.py can be imported too.
        folders = {name.rsplit(".", depth)[0] for name in listed for depth in range(1, name.count(".") + 1)}
        native = {
            file.partition(".")[0].replace("/", ".")
            for file in wheel.archive.namelist()
            if re.fullmatch(r"sglang/srt/.*\.(?:cpython-.*|abi3)\.so", file)
        }
        modules = {name: Module() for name in sorted(folders | native)} | modules
        launch_flags, fields = flags.read_flags(wheel)
        metrics = names.read_metrics(wheel)
        descriptions = {name: metric.pop("about") for name, metric in metrics.items()}
        described = {text: name for name, text in descriptions.items() if name not in self._descriptions}
        homes = _new_homes(modules, self._modules)

        self.data["releases"].append(release)
        self._note("flags", launch_flags, self._same_field(launch_flags))
        self._note("fields", fields)
        self._note("diffusion_flags", flags.diffusion_flags(wheel))
        self._note("routes", names.read_routes(wheel))
        self._note("variables", names.read_variables(wheel, set(self.data["variables"])))
        self._note(
            "metrics", metrics, {name: described.get(text) for name, text in self._descriptions.items()}
        )
        added = modules.keys() - self._modules.keys()
        successors = {
            name: _successor(name, self._modules[name], homes, added)
            for name in self._modules.keys() - modules.keys()
        }
        self._note("modules", {name: _module_facts(module) for name, module in modules.items()}, successors)
        self._note_names(modules, homes, successors)
        self._modules, self._descriptions = modules, descriptions

    def retired(self) -> list[str]:
        """The flags, routes and metrics that the last release deprecates or removes."""
        timelines = (each for kind in ("flags", "routes", "metrics") for each in self.data[kind].items())
        return sorted(
            name for name, facts in timelines if "state" in facts.get(self.data["releases"][-1], ())
        )

    def packed(self) -> bytes:
        return lzma.compress(json.dumps(self.data, indent=0, sort_keys=True, separators=(",", ":")).encode())

    def _note(self, kind: str, now: Facts, successors: dict[str, str | None] | None = None) -> None:
        before, release = self._before[kind], self.data["releases"][-1]
        for name in now.keys() | before.keys():
            if name not in now:
                use = before[name].get("use") or (successors or {}).get(name)
                self.data[kind].setdefault(name, {})[release] = {"state": "gone"} | (
                    {"use": use} if use else {}
                )
            elif now[name] != before.get(name):
                self.data[kind].setdefault(name, {})[release] = now[name]
        self._before[kind] = now

    def _same_field(self, now: Facts) -> dict[str, str | None]:
        """For each earlier flag, one that now sets the same field in the same way."""

        def effect(name: str, flag: Facts) -> tuple[str, str]:
            return flag.get("field", name[2:].replace("-", "_")), flag["takes"]

        by_effect = {effect(name, flag): name for name, flag in now.items() if "state" not in flag}
        return {name: by_effect.get(effect(name, flag)) for name, flag in self._before["flags"].items()}

    def _note_names(
        self, modules: dict[str, Module], homes: dict[str, list[str]], successors: dict[str, str | None]
    ) -> None:
        bound, release = names.bound_names(modules), self.data["releases"][-1]
        children = defaultdict(set)
        for name in modules:
            package, _, child = name.rpartition(".")
            children[package].add(child)
        for name in sorted(modules.keys() | successors.keys()):
            missing = self._importable[name] - bound.get(name, set()) - children[name]
            changed = defaultdict(list)
            for each in sorted(missing - self._missing[name]):
                source = self._modules[name].imported.get(each, "") if name in self._modules else ""
                # A name that was only passed on is where it came from. One that moved is new in one module.
                candidates = [source] if each in bound.get(source, ()) else homes.get(each, [])
                home = candidates[0] if len(candidates) == 1 else ""
                if name in modules or (home and home != successors[name]):
                    changed[home].append(each)
            if name in modules:
                changed["back"] = sorted(self._missing[name] - missing)
                self._missing[name] = missing
                self._importable[name] |= _offered(name, modules, bound[name]) | children[name]
            else:
                self._missing[name].update(*changed.values())
            if noted := {where: " ".join(each) for where, each in changed.items() if each}:
                self.data["names"].setdefault(name, {})[release] = noted


def _offered(name: str, modules: dict[str, Module], bound: set[str]) -> set[str]:
    """The names that another project would import from a module: its own, and others of SGLang's."""
    module = modules[name]
    passed_on = {each for each, source in module.imported.items() if source.startswith("sglang")}
    if module.takes_all_of:
        passed_on |= {
            each
            for source in module.takes_all_of
            if source in modules
            for each in _offered(source, modules, bound)
            if not each.startswith("_")
        }
    return (module.defined | passed_on) & bound


def _new_homes(modules: dict[str, Module], before: dict[str, Module]) -> dict[str, list[str]]:
    """For each name, the modules that define it now and did not before."""
    homes = defaultdict(list)
    for name, module in modules.items():
        for each in module.defined - before.get(name, Module()).defined:
            homes[each].append(name)
    return homes


def _module_facts(module: Module) -> Facts:
    facts: Facts = {"runs": True} if module.is_runnable else {}
    if module.is_deprecated:
        facts |= {"state": "deprecated"} | ({"use": module.takes_all_of[0]} if module.takes_all_of else {})
    return facts


def _successor(name: str, old: Module, homes: dict[str, list[str]], added: set[str]) -> str | None:
    """The module that now defines most of what a removed one did, or that it only passed on."""
    if not old.defined:
        namesakes = [each for each in added if each.rpartition(".")[2] == name.rpartition(".")[2]]
        return next(iter(old.takes_all_of or (namesakes if len(namesakes) == 1 else [])), None)
    telling = [each for each in old.defined if len(homes.get(each, ())) < 4 and each != "logger"]
    votes = Counter(home for each in telling for home in homes.get(each, ()))
    best = max(sorted(votes), key=votes.__getitem__, default=None)
    return best if best and votes[best] >= _MOST_OF_A_MODULE * len(telling) else None
