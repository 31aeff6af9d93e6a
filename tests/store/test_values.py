"""What loading a stored value says when it cannot."""

import pytest

from asyncdag._store import values


@pytest.mark.parametrize("module", ["__main__", __name__])
def test_a_class_that_cannot_be_found_is_named_and_a_script_is_blamed_only_for_its_own(module):
    with pytest.raises(values.Unreadable, match=r"The result no longer loads .*Order") as caught:
        values.load(f"c{module}\nOrder\n.".encode(), "The result")
    assert ("defined in a script" in str(caught.value)) == (module == "__main__")
