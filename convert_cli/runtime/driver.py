"""Opens one runtime for the output of a conversion, whether that is one package or a folder of them."""

import numpy as np

from convert_cli.calls import Feed, Runtime
from convert_cli.package.bundle import Bundle
from convert_cli.package.metadata import FORMAT_KEY
from convert_cli.runtime import caller
from convert_cli.runtime.coreml import CoreML
from convert_cli.runtime.selection import choose_runtime, open_runtime
from convert_cli.settings import GateOptions
from convert_cli.tasks.static import POSITION


def open_bundle(bundle: Bundle, options: GateOptions) -> Runtime:
    """The runtime holds a static package's caches, so its calls do not give them.

    The simulator takes a folder as one joined program, so that it can still read each weight once for all calls.
    """
    whole = bundle.whole
    is_static = FORMAT_KEY in whole.metadata and POSITION in whole.inputs
    if (is_static or len(bundle.packages) > 1) and choose_runtime(options.runtime, whole.ios) == "coreml":
        return _Chain(bundle, options.compute_units)
    return open_runtime(caller.in_program(whole) if is_static else whole, options.runtime, options.compute_units)


class _Chain(CoreML):
    def __init__(self, bundle: Bundle, compute_units: str) -> None:
        self.package = bundle.whole
        self._links = [CoreML(package, bundle.units_for(package, compute_units)) for package in bundle.packages]

    def start(self) -> "_ChainSession":
        return _ChainSession(self._links, caller.Caches(self.package))


class _ChainSession:
    """Each package takes its inputs by name, from the app's and from those that the earlier ones gave."""

    def __init__(self, links: list[CoreML], caches: caller.Caches) -> None:
        self._sessions, self._caches = [(link.package, link.start()) for link in links], caches

    def predict(self, feed: Feed, function: str | None = None) -> dict[str, np.ndarray]:
        values = {**feed, **self._caches.arrays}
        for package, session in self._sessions:
            wanted = package.signatures[package.function(function).name].inputs
            results = session.predict({name: values[name] for name in wanted}, function)
            values |= results
        self._caches.store(feed, values)
        return results
