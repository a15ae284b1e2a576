import os
import shutil
import tempfile

import pytest
from hypothesis import settings
from random_models import write_idefics3, write_llama

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for tensor parallelism

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_configure(config):
    """Engines and subprocesses of one run share compiled programs, and leave the user's cache alone."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="jaxmm-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("tiny_llama"))


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("tiny_vlm"))
