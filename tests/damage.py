"""Ways in which a file gets damaged, for hypothesis."""

from hypothesis import strategies as st

_PATCHES = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\xff\xff\xff\x7f", bytes(8)])


@st.composite
def damaged(draw, whole, patches=_PATCHES):
    """The bytes with one bit flipped, or cut short, or with a stretch overwritten, inserted or lost."""
    place = draw(st.randoms(use_true_random=True)).randrange(len(whole))  # Evenly, not mostly at the ends.
    head, tail, patch = whole[:place], whole[place:], draw(patches)
    flipped = bytes([tail[0] ^ 1 << draw(st.integers(0, 7))]) + tail[1:]
    overwritten = (patch + tail[len(patch) :])[: len(tail)]
    return head + draw(st.sampled_from([flipped, overwritten, patch + tail, tail[len(patch) :], b""]))
