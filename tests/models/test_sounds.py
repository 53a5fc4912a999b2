import numpy as np
import pytest
import soundfile

import layerknn as lk
from layerknn.data import media

pytestmark = pytest.mark.filterwarnings("error::layerknn.core.errors.Notice")
RATE = 8_000


def tone(rate=RATE, seconds=4):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)


@pytest.mark.parametrize(
    ("suffix", "subtype"),
    [("wav", "GSM610"), ("wav", "G721_32"), ("wav", "ULAW"), ("ogg", None), ("mp3", None)],
)
def test_compressed_sounds_are_read_whole(tmp_path, suffix, subtype):
    soundfile.write(path := tmp_path / f"a.{suffix}", tone(), RATE, subtype)
    array, rate = media.sound(path).values()
    assert (len(array) / rate, array.std()) == pytest.approx((4, tone().std()), rel=0.03)


def test_an_mp3_that_is_longer_than_its_header_says_is_refused(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", tone(16_000), 16_000)
    content = path.read_bytes()
    path.write_bytes(content + b"TAG" + bytes(125))
    assert len(media.sound(path)["array"]) == 64_000
    without_header = content[content.index(content[:2], 4) :]
    for changed in (content + content, without_header):
        path.write_bytes(changed)
        with pytest.raises(lk.Error, match=r"a\.mp3.* goes on after the .* s"):
            media.sound(path)


def test_a_flac_without_a_length_is_not_called_too_long(tmp_path):
    soundfile.write(path := tmp_path / "a.flac", tone(), RATE)
    content = path.read_bytes()
    path.write_bytes(content[:22] + bytes(4) + content[26:])
    with pytest.raises(lk.Error, match="does not state its length"):
        media.sound(path)


def test_whole_numbers_are_scaled_by_their_type():
    for kind, scale in [(np.int16, 2**15), (np.int32, 2**31)]:
        found = media.sound({"array": (tone() * scale).astype(kind), "sampling_rate": RATE})
        np.testing.assert_allclose(found["array"], tone(), atol=1e-4)
    with pytest.warns(UserWarning, match="use only 16 bits"):
        media.sound({"array": (tone() * 2**15).astype(int).tolist(), "sampling_rate": RATE})


@pytest.mark.parametrize("rate", [8_000, 22_050, 44_100])
def test_resampling_keeps_pitch_and_length(rate):
    found = media.resampled({"array": tone(rate), "sampling_rate": rate}, 16_000)
    np.testing.assert_allclose(found[100:-100], tone(16_000)[100:-100], atol=2e-3)
