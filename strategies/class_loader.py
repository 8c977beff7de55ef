"""Load the class that `module:Class` names."""

import hashlib
import pkgutil
import sys
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from flwr.serverapp.strategy import Strategy

from fedevent.errors import FedEventError
from fedevent.federation.algorithm import Algorithm


def load_strategy_class(reference: str, directory: Path | None) -> type[Algorithm] | type[Strategy]:
    """Return the class. A file in `directory` takes precedence over a package of the same name."""
    module_name, _, class_name = reference.partition(":")
    if directory and str(directory) not in sys.path:
        sys.path.append(str(directory))  # for the user's packages, and the imports of their file
    try:
        if directory and (path := directory / f"{module_name}.py").is_file():
            loaded = attrgetter(class_name)(_import_file(path))
        else:
            loaded = pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise FedEventError(f"Cannot load the strategy '{reference}': {error}.") from error
    if not (isinstance(loaded, type) and issubclass(loaded, Algorithm | Strategy)):
        raise FedEventError(
            f"'{reference}' is not a subclass of fedevent.federation.algorithm.Algorithm "
            "or flwr.serverapp.strategy.Strategy."
        )
    return loaded


@cache
def _import_file(path: Path) -> ModuleType:
    """Import under a unique name, so that a `strategies.py` does not replace this package."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    sys.modules[name] = module = module_from_spec(spec)
    loader.exec_module(module)
    return module
