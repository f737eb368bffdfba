"""The committed sounds are well formed, level, distinct and reproducible."""

import itertools
import math
import subprocess
import sys
import wave
from array import array

import pytest
import synthesize_sounds
from synthesize_sounds import SOUNDS_DIR

NAMES = ["approved", "attention", "ended", "error", "question", "unsafe"]
RATE = 22050
each_sound = pytest.mark.parametrize("name", NAMES)


def read(name, directory=SOUNDS_DIR):
    with wave.open(str(directory / f"{name}.wav")) as file:
        return array("h", file.readframes(file.getnframes()))


def dbfs(amplitude):
    return 20 * math.log10(amplitude / 32768)


def energy(samples):
    return sum(value * value for value in samples)


def zero_crossings(samples):
    return sum((a < 0) != (b < 0) for a, b in zip(samples, samples[1:]))


@pytest.fixture(scope="module")
def regenerated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sounds") / "new"
    subprocess.run([sys.executable, synthesize_sounds.__file__, str(directory)], check=True)
    return directory


def test_exactly_the_expected_sounds_exist(regenerated):
    for directory in (SOUNDS_DIR, regenerated):
        assert sorted(path.stem for path in directory.glob("*.wav")) == NAMES


@each_sound
def test_format_and_length(name):
    with wave.open(str(SOUNDS_DIR / f"{name}.wav")) as file:
        assert (file.getnchannels(), file.getsampwidth(), file.getframerate()) == (1, 2, RATE)
        assert 0.25 <= file.getnframes() / RATE <= 0.9


@each_sound
def test_level(name):
    samples = read(name)
    assert dbfs(math.sqrt(energy(samples) / len(samples))) == pytest.approx(-20, abs=0.5)
    assert dbfs(max(map(abs, samples))) <= -3


@each_sound
def test_no_click_at_either_end(name):
    samples = read(name)
    assert samples[0] == samples[-1] == 0
    assert max(map(abs, samples[:8] + samples[-100:])) < 200


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(NAMES, 2)))
def test_sounds_differ(first, second):
    a, b = read(first), read(second)
    correlation = sum(x * y for x, y in zip(a, b)) / math.sqrt(energy(a) * energy(b))
    assert abs(correlation) < 0.5


@pytest.mark.parametrize(("name", "rises"), [("question", True), ("error", False)])
def test_contour(name, rises):
    samples = read(name)
    early, late = (zero_crossings(samples[start : start + RATE // 10]) for start in (0, RATE * 2 // 5))
    assert (late / early if rises else early / late) > 1.2


@each_sound
def test_committed_file_matches_the_script(name, regenerated):
    committed, fresh = read(name), read(name, regenerated)
    assert len(committed) == len(fresh)
    # Maths libraries differ in their last bits, which can tip a rounding.
    assert max(abs(a - b) for a, b in zip(committed, fresh)) <= 1
