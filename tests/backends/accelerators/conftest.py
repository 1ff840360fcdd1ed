import pytest
from accelerator_rig import find_rig


@pytest.fixture
def rig(request):
    return find_rig(request.param)
