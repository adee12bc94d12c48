import pytest

from kinoray.cli.reference import generate_reference
from tests.support.shell import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def reference():
    return generate_reference()


def test_committed_reference_is_up_to_date(reference):
    committed = (REPOSITORY_ROOT / "docs/cli.md").read_text(encoding="utf-8")
    assert committed == reference, "docs/cli.md is stale. Run `python -m kinoray.cli.reference`."


def test_options_common_to_all_families_are_described_once(reference):
    assert reference.count("`--weight-decay, --wd NUMBER`") == 1


@pytest.mark.parametrize("row", ["| `--npb` | `--batch-norm train` |", "| `--twice-sample` | `--sampling twice` |"])
def test_aliases_are_listed_once(reference, row):
    assert reference.count(row) == 1
