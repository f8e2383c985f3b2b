import pytest

import convert_cli

pytest.importorskip("coreai_torch")


@pytest.fixture(scope="session")
def model(tiny):
    return tiny("llama", num_hidden_layers=2, hidden_size=32, intermediate_size=64)


@pytest.fixture(scope="session")
def bundle(model, tmp_path_factory):
    """In fp32 and unverified, with a context past the 256 positions at which Apple's engines first grow a cache."""
    output = tmp_path_factory.mktemp("bundle") / "llama.coreai"
    return convert_cli.convert(model, output=output, target="ios27", precision="fp32", context=270, verify=False).path
