"""Decoding methods: the built-in ones, and the classes for writing another.

Nothing here calls a model or owns a cache.
"""

from counterpoint.methods.adacad import AdaCAD
from counterpoint.methods.arr import ARR
from counterpoint.methods.auto import Auto
from counterpoint.methods.base import (
    Asked,
    Branch,
    ContextContrast,
    Contrast,
    Method,
    Opening,
    Ruling,
    Setting,
    Step,
    option,
)
from counterpoint.methods.cad import CAD
from counterpoint.methods.cd import CD
from counterpoint.methods.coiecd import COIECD
from counterpoint.methods.combined import Combined
from counterpoint.methods.confcd import ConfCD
from counterpoint.methods.contrastive_search import ContrastiveSearch
from counterpoint.methods.dola import DoLa
from counterpoint.methods.lgcd import LGCD
from counterpoint.methods.plain import Plain
from counterpoint.methods.proxy import Proxy
from counterpoint.methods.registry import known_methods, load_methods, parse_method, register

for _kind in (Plain, CAD, AdaCAD, ConfCD, COIECD, ARR, Auto, CD, Proxy, LGCD, DoLa, ContrastiveSearch):
    register(_kind)

__all__ = [
    "ARR",
    "CAD",
    "CD",
    "COIECD",
    "LGCD",
    "AdaCAD",
    "Asked",
    "Auto",
    "Branch",
    "Combined",
    "ConfCD",
    "ContextContrast",
    "Contrast",
    "ContrastiveSearch",
    "DoLa",
    "Method",
    "Opening",
    "Plain",
    "Proxy",
    "Ruling",
    "Setting",
    "Step",
    "known_methods",
    "load_methods",
    "option",
    "parse_method",
    "register",
]
