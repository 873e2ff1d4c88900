"""Adds Cython's C++ to the package, to be compiled on first use, and the hook for DTENSOR_DISPATCH_AUTO beside it."""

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
        sources["translate"](root / "dtensor_dispatch" / "_engine")
        wheel_root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.copy_file(str(SOURCE.parent / "dtensor_dispatch_auto.pth"), wheel_root)


setup(cmdclass={"build_py": BuildWithTranslation})
