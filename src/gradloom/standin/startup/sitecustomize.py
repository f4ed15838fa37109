"""Python runs this as it starts, because `gradloom run` has put this folder on PYTHONPATH."""

import importlib
import importlib.util
import os
import runpy
import sys

_here = os.path.dirname(__file__)
sys.path[:] = [path for path in sys.path if path != _here]

# A child process may be another environment's Python, which has no gradloom.
if importlib.util.find_spec("gradloom"):
    # By path, so that nothing heavy is imported before the program's first line.
    runpy.run_path(os.path.join(os.path.dirname(_here), "finder.py"))["install"]()

# The environment may have a file of this name too, which this one hides.
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__):
    importlib.import_module(__name__)
sys.modules.setdefault(__name__, _this)
