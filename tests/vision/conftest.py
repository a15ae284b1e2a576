import pytest
from random_models.qwen_vl import write_qwen_vl


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return write_qwen_vl(tmp_path_factory.mktemp("tiny_qwen"))
