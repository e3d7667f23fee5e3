"""One word has one meaning."""

import re
from collections import Counter
from pathlib import Path

import onnx_mps

# Pickles name both classes that are called `Origin`. The compiler has graphs and values of its own.
SHARED = {"Node", "Origin", "Value"}


def test_no_two_classes_share_a_name():
    sources = (path.read_text(encoding="utf-8") for path in Path(onnx_mps.__file__).parent.rglob("*.py"))
    counts = Counter(name for source in sources for name in re.findall(r"(?m)^class _?(\w+)", source))
    assert {name for name, count in counts.items() if count > 1} <= SHARED
