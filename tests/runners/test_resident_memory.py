"""What stays resident after a load, and after passes that each have another number of rows."""

import os
import platform
import subprocess
import sys

import pytest

GROWTH = """
import psutil, torch
from counterpoint.runners.transformers.linear import best_layout

layer = torch.nn.Linear(64, 64)
layer = best_layout(layer, compact=False)(layer.weight, layer.bias)

def resident_after(row_counts):
    for rows in row_counts:
        layer(torch.zeros(rows, 64))
    return psutil.Process().memory_info().rss

early = resident_after(range(700, 550, -1))
print((resident_after(range(550, 0, -1)) - early) / 2**20)
"""
LEFT_FREE = """
import ctypes, psutil
from counterpoint import LLM

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
loaded = psutil.Process().memory_info().rss
ctypes.CDLL(None).malloc_trim(0)
print((loaded - psutil.Process().memory_info().rss) / 2**20)
"""
ONE_PAGE = """
import psutil, torch
from counterpoint.runners.transformers.page_pool import PageLayout, PagePool

pool = PagePool({0: torch.zeros(2, 32, 64)}, None, PageLayout(32, in_runs=True))
before = psutil.Process().memory_info().rss
pool.extend([], 1, 2**33)
print((psutil.Process().memory_info().rss - before) / 2**20)
"""
VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")


def growth_in_megabytes(**settings):
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES} | settings
    return float(subprocess.check_output([sys.executable, "-c", GROWTH], env=environment))


@pytest.mark.slow
def test_new_shapes_add_far_less_memory_than_under_onednns_own_limit():
    assert growth_in_megabytes() < growth_in_megabytes(**dict.fromkeys(VARIABLES, "1024")) / 4


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has malloc_trim.")
def test_a_load_leaves_no_freed_megabytes_resident():
    assert float(subprocess.check_output([sys.executable, "-c", LEFT_FREE])) < 10


@pytest.mark.slow
def test_a_pool_s_room_is_not_resident_even_with_huge_pages():
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    assert float(subprocess.check_output([sys.executable, "-c", ONE_PAGE], env=environment)) < 20
