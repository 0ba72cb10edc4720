import dataclasses
import errno
import shutil

import jax
import numpy as np
import pytest

from bitnet_jax import InputError
from bitnet_jax.config import StreamingConfig
from bitnet_jax.errors import LayerReadError
from bitnet_jax.formats.exporting.export import export
from bitnet_jax.formats.opening import open_model
from bitnet_jax.lora.identity import read_base
from bitnet_jax.lora.streaming import disk
from bitnet_jax.lora.streaming.layout import LayerLayout, page_aligned
from bitnet_jax.lora.streaming.store import open_store
from tests.formats.models import edit_json, random_model
from tests.streaming.adapted import BASE
from tests.support import snapshot


@pytest.fixture
def roots(tmp_path):
    return [str(tmp_path / "one"), str(tmp_path / "two")]


def read(store, layer, reader=None):
    return (reader or disk.DiskReader(store, StreamingConfig())).read(layer, page_aligned(store.layer_bytes))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.write_bytes(content)


def test_layers_alternate_and_hold_the_models_codes_whatever_the_folders_order(roots, tmp_path):
    stored = open_model(BASE)
    open_store(stored, roots)
    assert sorted(path.name[-5] for path in tmp_path.glob("two/*/*.bin")) == ["1", "3"]
    before = snapshot(tmp_path)
    store = open_store(dataclasses.replace(stored, packed=None, projection=None), roots[::-1])
    assert snapshot(tmp_path) == before
    for layer in range(5):
        packed = LayerLayout(stored.config).view(layer, read(store, layer))["down"]["rounded"]
        np.testing.assert_array_equal(packed.unpack(72).codes, stored.projection(layer, "down").ternary.codes)


def test_a_build_that_was_cut_short_starts_again(roots):
    stored = open_model(BASE)

    def fail_late(layer, name):
        if layer == 3:
            raise KeyboardInterrupt
        return stored.packed(layer, name)

    with pytest.raises(KeyboardInterrupt):
        open_store(dataclasses.replace(stored, packed=fail_late), roots)
    assert read(open_store(stored, roots), 4).any()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda store: shutil.rmtree(store.folders[0].parent), "A drive is missing: .*one should hold"),
        (lambda store: shutil.rmtree(store.folders[1].parent), "A drive is missing: .*two should hold"),
        (lambda store: store.path(3).unlink(), "Layer 3 .* is missing. To build the store again, delete"),
        (lambda store: store.path(2).write_bytes(b"x"), "Layer 2 .* has 1 bytes"),
        (lambda store: edit_json(store.folders[1] / "manifest.json", drive=0), "manifests are damaged"),
        (lambda store: (store.folders[1] / "manifest.json").write_text("{"), "damaged.*To build the store again"),
        (lambda store: edit_json(store.folders[0] / "manifest.json", format_version=2), "Upgrade"),
    ],
)
def test_a_broken_store_is_refused_and_left_alone(roots, tmp_path, damage, message):
    damage(open_store(open_model(BASE), roots))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        open_store(open_model(BASE), roots)
    assert snapshot(tmp_path) == before


def test_damage_is_found_on_the_first_read_and_after_a_change(roots):
    store = open_store(open_model(BASE), roots)
    reader = disk.DiskReader(store, StreamingConfig())
    read(store, 1, reader)
    for layer in (0, 1):
        flip_a_bit(store.path(layer))
        with pytest.raises(LayerReadError, match=f"Layer {layer} .* checksum"):
            read(store, layer, reader)
    shutil.rmtree(store.folders[1])
    with pytest.raises(LayerReadError, match=r"is gone. Mount its drive"):
        read(store, 3, reader)


def test_without_direct_io_it_says_so_or_refuses(roots, monkeypatch, caplog):
    store, real_open = open_store(open_model(BASE), roots), disk._open

    def refuse_on_the_second(path, direct):
        if direct and path.parent == store.folders[1]:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, False)

    monkeypatch.setattr(disk, "_open", refuse_on_the_second)
    reader = disk.DiskReader(store, StreamingConfig())
    assert reader.io == "mixed" and "page cache" in caplog.text and read(store, 1, reader).any()
    assert disk.DiskReader(store, StreamingConfig(io="buffered")).io == "buffered"
    with pytest.raises(InputError, match="no direct I/O"):
        disk.DiskReader(store, StreamingConfig(io="direct"))


def test_a_disk_that_is_too_small_is_refused_before_anything_is_packed(roots):
    with pytest.raises(InputError, match="The layer store needs"):
        open_store(open_model("random:width=1048576,ffn=1048576,layers=999"), roots)


def test_fingerprints_follow_the_weights_through_exports_and_never_change(tmp_path):
    stored = random_model()
    packed, latent = (read_base(open_model(export(stored, kind, tmp_path / kind))) for kind in ("hf", "hf-latent"))
    assert packed.fingerprints == read_base(stored).fingerprints[:1] and len(latent.fingerprints) == 2
    assert read_base(random_model(rope_base=500.0)).fingerprints[0] != packed.fingerprints[0]
    assert read_base(open_model(BASE)).fingerprints == [
        "171c265f7bf053f3da6ded9d2f96b4d9181f1f91410077f943072265edc8fc91"
    ]


def test_a_generated_model_is_the_same_however_it_is_read():
    for origin in (BASE, "random:width=64,ffn=96,layers=1,vocab=1500,tie_head=false"):
        stored, layers = open_model(origin), [[], []]
        read_base(stored, lambda _, layer: layers[0].append(layer))  # noqa: B023
        read_base(dataclasses.replace(stored, packed=None), lambda _, layer: layers[1].append(layer))  # noqa: B023
        jax.tree.map(np.testing.assert_array_equal, *layers)
        np.testing.assert_array_equal(stored.table("head", slice(7, 99)), stored.table("head", slice(None))[7:99])
        shares = np.unique(stored.projection(0, "up").ternary.codes, return_counts=True)[1]
        np.testing.assert_allclose(shares / shares.sum(), [0.25, 0.5, 0.25], atol=0.03)
    with pytest.raises(InputError, match="Did you mean width"):
        open_model("random:widht=8")
