"""Layers of different widths share one pool of pages."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from ds_ops.cache.pages import PAGE_SIZE
from ds_ops.cache.store import LayerSpec, PagedStore, StoreSpec

KINDS = st.builds(LayerSpec, st.integers(1, 4), st.sampled_from([8, 16, 24, 64]), st.sampled_from([None, 512]))
LAYERS = st.lists(KINDS, min_size=1, max_size=3).flatmap(
    lambda kinds: st.lists(st.sampled_from(kinds), min_size=1, max_size=60)
)


def spec_of(layers):
    return StoreSpec(tuple(layers), torch.float32, torch.device("cpu"))


@given(LAYERS)
def test_no_two_layers_overlap_while_their_groups_have_different_pages(layers):
    groups = spec_of(layers).groups()
    store, pages = PagedStore(spec_of(layers), len(groups.windows)), [group for group, _ in groups.places]
    assert [groups.windows[page] for page in pages] == [layer.window for layer in layers]
    parts = [cache[page] for index, page in enumerate(pages) for cache in store.caches(index)]
    for number, part in enumerate(parts):
        kv_heads, head_size, _ = layers[number // 2]
        assert part.shape == (kv_heads, PAGE_SIZE, head_size) and part.is_contiguous() and part.data_ptr() % 16 == 0
        part.fill_(number)
    assert all((part == number).all() for number, part in enumerate(parts))


def test_the_narrower_layers_of_gemma_4_31b_waste_no_memory():
    spec = spec_of([*[LayerSpec(16, 256, 1024)] * 5, LayerSpec(4, 512)] * 10)
    size, windows, _ = spec.groups()
    assert size * max(spec.token_bytes()) * len(windows) == sum(spec.token_bytes()) and len(windows) <= 12
