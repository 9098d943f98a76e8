import pytest

from tests.reproduce.adapt.support import CLASS_NAMES, run_adapt, select_digits
from tests.support import save_images


@pytest.fixture(scope="session")
def baseline(demo, tmp_path_factory):
    """Directories of three classes with special characters in their names, and the report of adapting to them."""
    root = tmp_path_factory.mktemp("baseline")
    for name, domain, part in (("source", "Hand", "train"), ("target", "Print", "train"), ("test", "Print", "test")):
        save_images(select_digits(demo, domain, part, [30, 0, 0, 30, 30]), root / name)
        for label, class_name in zip((0, 3, 4), CLASS_NAMES, strict=True):
            (root / name / str(label)).rename(root / name / class_name)
    return root, run_adapt(root, root / "out", "--source", root / "source", "--test", root / "test", "--json").json
