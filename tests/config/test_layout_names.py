import pytest

from parallelx import Layout
from parallelx.errors import UserError
from parallelx.estimating.layouts import layouts_of


def test_every_layout_is_found_by_its_name():
    layouts = list(layouts_of(12, Layout(), trains=True))
    assert len({layout.name for layout in layouts}) == len(layouts) == 6 + 12 * 4
    assert all(Layout.from_name(layout.name) == layout and layout.world_size == 12 for layout in layouts)


@pytest.mark.parametrize("name", ["", "tp", "xp2", "dp2_fsdp2", "tp2_tp2", "tp2 pp2"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(UserError, match="not a layout"):
        Layout.from_name(name)
