"""Real clients, unchanged, against their own results on onnxruntime."""

import pytest

from tests.support import clients, environments

pytestmark = pytest.mark.download

# optimum needs an older transformers than the other tests do.
APART = ("optimum-onnx==0.1.0", "sentence-transformers==5.7.0", "fastembed==0.10.0")
INSTALLED_HERE = {"rapidocr": "rapidocr_onnxruntime", "piper": "piper"}


@pytest.mark.parametrize("name", INSTALLED_HERE)
def test_a_client_gives_its_own_results(name, accelerator):
    pytest.importorskip(INSTALLED_HERE[name])
    assert clients.compare(name, accelerator) <= 1e-3


@pytest.mark.parametrize("name", [name for name in clients.CLIENTS if name not in INSTALLED_HERE])
def test_a_client_in_its_own_environment_gives_its_own_results(name):
    printed = environments.run(environments.python_with(*APART), "-m", clients.__name__, name)
    assert float(printed.split()[-1]) <= 1e-3
