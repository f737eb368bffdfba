"""Reading, levelling and caching a user's own sounds."""

import asyncio
import os
import random

import pytest
from conftest import need
from harness.audio import FLOAT, PCM, chunk, levels, mp3, tone, wav
from harness.programs import stand_in
from harness.sandbox import write

import opencode_tools as tools

SHAPES = [(PCM, 8), (PCM, 16), (PCM, 24), (PCM, 32), (FLOAT, 32), (FLOAT, 64)]
UNUSABLE = {
    "no bytes": (b"", "not a WAV file"),
    "text": (b"RIFF is only how this text begins", "not a WAV file"),
    "no chunks": (wav()[:12], "header is incomplete"),
    "cut header": (wav()[:30], "header is incomplete"),
    "endless chunk": (wav(before=b"LIST\xff\xff\xff\xff"), "header is incomplete"),
    "compressed": (wav(encoding=2), "not mono or stereo PCM or float"),
    "surround": (wav(channels=6), "not mono or stereo PCM or float"),
    "no channels": (wav(channels=0), "not mono or stereo PCM or float"),
    "no rate": (wav(rate=0), "sample rate"),
    "no data": (wav([]), "empty"),
    "half a frame": (wav([0.5], channels=2), "empty"),
    "too long": (wav(tone(frames=10001), rate=1000), "longer than 10 seconds"),
    "silent": (wav([0] * 10), "silent"),
    "nan": (wav([0.5, float("nan")], FLOAT, 32), "not usable numbers"),
    "huge": (wav([1e300], FLOAT, 64), "not usable numbers"),
}


@pytest.fixture
def folder(inside):
    inside.configure(notificationSoundDirectory="sounds")
    (inside.config / "sounds").mkdir()
    return inside.config / "sounds"


def played(kind="ended"):
    return asyncio.run(tools.sound_for(kind, tools.load_settings(".")))


def faults(kind="ended"):
    return asyncio.run(tools.custom_sound(kind, tools.load_settings(".")))[1]


def ours(kind="ended"):
    return tools.data_path("sounds", kind + ".wav")


@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("encoding", "bits"), SHAPES)
def test_every_pcm_and_float_shape_gives_the_same_samples(encoding, bits, channels, extensible):
    sound = tools.parse_wav(wav(tone(), encoding, bits, channels, extensible=extensible))
    assert (sound.channels, sound.rate) == (channels, 8000)
    assert list(sound.samples) == pytest.approx(tone(), abs=0.01)


def test_odd_chunks_are_skipped_and_a_cut_file_plays_what_it_has():
    assert len(tools.parse_wav(wav(before=chunk(b"LIST", b"odd"))[:-101]).samples) == 749


def test_exactly_ten_seconds_are_allowed():
    assert len(tools.parse_wav(wav(tone(frames=10000), rate=1000)).samples) == 10000


def test_time_is_linear_in_the_number_of_chunks():
    assert len(tools.parse_wav(wav(before=chunk(b"junk", b"") * (tools.MAX_SOUND_BYTES // 8))).samples) == 800


@pytest.mark.parametrize(("content", "cause"), UNUSABLE.values(), ids=UNUSABLE)
def test_an_unusable_file_falls_back_to_ours_and_says_why(folder, content, cause):
    write(folder / "ended.wav", content)
    assert played() == ours()
    (fault,) = faults()
    assert fault.startswith("~/.config/opencode/sounds/ended.wav is not used: ")
    assert cause in fault


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.write_bytes(wav().ljust(tools.MAX_SOUND_BYTES + 1)), "larger than 4,194,304 bytes"),
        (os.mkfifo, "not a regular file"),
        (lambda path: path.symlink_to("gone"), "No such file or directory"),
    ],
    ids=["oversized", "pipe", "dangling"],
)
def test_what_cannot_be_read_is_refused_unparsed(folder, make, cause):
    make(folder / "ended.wav")
    assert faults() == [f"~/.config/opencode/sounds/ended.wav is not used: {cause}"]


@pytest.mark.slow
def test_a_mutated_file_is_either_refused_or_levelled(tmp_path):
    chance, accepted = random.Random(5), 0
    seeds = [wav(tone(frames=24), *shape, 2, extensible=flag) for shape in SHAPES for flag in (False, True)]
    for _ in range(4000):
        content = bytearray(chance.choice(seeds))
        for _ in range(chance.randint(1, 4)):
            at = chance.randrange(len(content))
            content[at : at + chance.choice((0, 1, 1, 1, 4))] = chance.choice((b"\0", b"\xff", chance.randbytes(1)))
        try:
            sound = tools.parse_wav(bytes(content))
        except tools.FormatProblem:
            continue
        accepted += 1
        tools.write_levelled(sound, 1, str(tmp_path / "out.wav"))
        assert levels(tmp_path / "out.wav")[1] <= -2.99
    assert 400 < accepted < 3600


@pytest.mark.parametrize("samples", [tone(0.001), tone(1), tone(30)], ids=["faint", "full", "overdriven"])
def test_sounds_are_levelled_to_minus_20_dbfs(folder, samples):
    write(folder / "ended.wav", wav(samples, FLOAT, 32))
    assert levels(played())[0] == pytest.approx(-20, abs=0.05)


def test_a_peak_is_kept_to_minus_3_dbfs(folder):
    write(folder / "ended.wav", wav([1, *tone(0.001)]))
    rms, peak = levels(played())
    assert peak == pytest.approx(-3, abs=0.05)
    assert rms < -20


def test_volume_scales_our_sounds_too(inside):
    inside.configure(notifyVolume=0.5)
    assert levels(played())[0] == pytest.approx(levels(ours())[0] - 6.02, abs=0.5)


def test_a_sound_is_levelled_once_until_it_is_replaced(folder):
    write(folder / "ended.wav", wav())
    first = played()
    made = tools.stamp(first)
    assert (played(), tools.stamp(first)) == (first, made)
    write(folder / "ended.wav", wav(rate=16000))
    assert played() != first
    assert (played("error"), faults("error")) == (ours("error"), [])


def test_wav_comes_before_mp3_unless_it_is_unusable(folder):
    need("mpg123")
    write(folder / "ended.mp3", mp3())
    decoded = played()
    assert levels(decoded)[0] == pytest.approx(-20, abs=0.05)
    write(folder / "ended.wav", wav())
    assert played() not in (decoded, ours())
    write(folder / "ended.wav", b"")
    assert played() == decoded


@pytest.mark.parametrize(
    ("content", "cause"), [(b"words", "could not decode"), (mp3(2000), "longer than 10")], ids=["text", "long"]
)
def test_an_unusable_mp3_falls_back(folder, content, cause):
    need("mpg123")
    write(folder / "ended.mp3", content)
    assert played() == ours()
    assert cause in faults()[0]


def test_mp3_takes_whichever_decoder_there_is(inside, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(inside.bin))
    monkeypatch.setattr(tools, "USUAL_PROGRAM_FOLDERS", ())
    write(folder / "ended.mp3", mp3())
    assert "MP3 needs one of mpg123, ffmpeg" in faults()[0]
    calls = stand_in(inside, "afconvert", f"open(sys.argv[-1], 'wb').write({wav()!r})")
    assert played() != ours()
    assert str(folder / "ended.mp3") in calls()[0]["arguments"]
