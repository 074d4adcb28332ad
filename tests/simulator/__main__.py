"""Runs a program or a module on the simulated device, with the arguments that `python` takes."""

import os
import runpy
import sys

if sys.argv[1] == "-m":
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[1:]
    sys.path.insert(0, os.path.dirname(os.path.abspath(sys.argv[0])))
    runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
