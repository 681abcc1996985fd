"""Lazy imports inside Lightning's dependencies, which save a third of the time to import it.

Through torchmetrics, Lightning imports Matplotlib and most of SciPy. A module's `__lazy_modules__`
(PEP 810) defers each until its first use, so whatever needs them still works. Only modules that do
not import their importer may be deferred, because the order of imports changes.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_DEFERRED_MODULES = {  # by the prefix of the importing module's name
    "scipy.signal.": {"scipy", "scipy.interpolate", "scipy.spatial", "scipy.stats"},
    "torch.hub": {"urllib.error", "urllib.request"},
    "torchmetrics.": {"torchmetrics.utilities.plot"},
}


def defer_unused_imports() -> None:
    """Affect all later imports of this process, which must therefore be recframe's own."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        prefix = next(filter(name.startswith, _DEFERRED_MODULES), None)
        spec = PathFinder.find_spec(name, path, target) if prefix else None
        if prefix and spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, _DEFERRED_MODULES[prefix])
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, deferred_modules: set[str]) -> None:
        super().__init__(name, path)
        self.deferred_modules = deferred_modules

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__lazy_modules__"] = self.deferred_modules
        super().exec_module(module)
