"""Tells which predictions of a classifier to distrust, and shows the evidence.

The names in `__init__.pyi` are the public API; the modules that hold them are private. They load on
first use, so that `import layerknn` and `layerknn --help` are instant.
"""

import lazy_loader

__version__ = "3.0.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
