"""Every test in tests/device, with this folder's fixtures."""

import importlib
import pkgutil

import device

for _module in pkgutil.iter_modules(device.__path__):
    for _name, _test in vars(importlib.import_module(f"device.{_module.name}")).items():
        if _name.startswith("test_"):
            assert _name not in globals(), f"two tests are called {_name}"
            globals()[_name] = _test
