"""Adds one step to the build: Cython's C++ goes into the package, to be compiled on first use."""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SOURCE = Path(__file__).parent / "src"


class BuildWithTranslation(build_py):
    def run(self) -> None:
        super().run()
        root = SOURCE if self.editable_mode else Path(self.build_lib)
        sources = runpy.run_path(str(SOURCE / "dtensor_dispatch" / "_build" / "sources.py"))
        sources["translate"](root / "dtensor_dispatch" / "native")


setup(cmdclass={"build_py": BuildWithTranslation})
