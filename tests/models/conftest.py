import sys

import pytest
from huggingface_hub import HfApi, constants, hf_hub_url
from models.hub_stand_in import HubStandIn


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HubStandIn()
    monkeypatch.setenv("LLAMAADDON_CACHE", str(tmp_path / "cache"))
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    # If huggingface_hub changes how it builds addresses, stop before any request leaves this machine.
    assert HfApi().endpoint == server.url
    assert hf_hub_url("org/m", "file", endpoint=server.url).startswith(server.url)
    yield server
    server.stop()
