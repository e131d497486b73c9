import pytest

from parallelx import Layout
from parallelx.errors import UserError
from parallelx.jobs.perf.estimating.layouts import layouts_of


def test_every_layout_is_found_by_its_name():
    layouts = list(layouts_of(12, Layout(), trains=True))
    assert len({layout.name for layout in layouts}) == len(layouts) == 6 + 12 * 4
    assert all(Layout.from_name(layout.name) == layout and layout.world_size == 12 for layout in layouts)


@pytest.mark.parametrize(
    "name", ["", "tp", "xp2", "dp2_fsdp2", "tp2_tp2", "tp2 pp2", "tp0", "dp2_zero4", "fsdp2_zero1"]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(UserError, match="not a layout"):
        Layout.from_name(name)


def test_the_newer_axes_have_names_too():
    layouts = list(layouts_of(8, Layout(), trains=True, positions=8192, experts=4))
    assert all(Layout.from_name(layout.name) == layout and layout.world_size == 8 for layout in layouts)
    assert {"cp8", "cp8_zero3", "fsdp2_cp2_ep4_tp2_sp", "ep4_pp2", "dp8_ep2"} <= {layout.name for layout in layouts}


@pytest.mark.parametrize(
    ("name", "ranks"), [("ep2", 2), ("cp2_ep2", 2), ("cp2_ep4", 4), ("dp4_ep2", 4), ("ep2_tp2", 4)]
)
def test_the_expert_axis_adds_only_the_ranks_that_it_lacks(name, ranks):
    assert Layout.from_name(name).world_size == ranks


@pytest.mark.parametrize(("name", "cause"), [("sp", "Set parallel.tensor"), ("dp3_ep2", "does not divide the 3")])
def test_axes_that_do_not_go_together(name, cause):
    assert cause in Layout.from_name(name).conflict
