"""Contrastive decoding for open-weight language models.

`__init__.pyi` lists the public names. Each is imported on first use, so `--help` does not wait for torch.
"""

import os

import lazy_loader

from counterpoint.errors import needing_extra

# With the kernels package installed, transformers would download code from the hub and run it, for any model.
# Older releases read this only once, at their import.
os.environ.setdefault("USE_HUB_KERNELS", "NO")

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# So that `import *` needs no extra.
__all__.remove("tune")


def __getattr__(name: str) -> object:
    if name == "tune":
        with needing_extra("eval", "tune"):
            return _load(name)
    return _load(name)
