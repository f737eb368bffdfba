"""Synthesize the bundled notification sounds: python3 tests/synthesize_sounds.py [DIR]"""

import argparse
import math
import struct
import wave
from pathlib import Path

SOUNDS_DIR = Path(__file__).resolve().parent.parent / "sounds"
RATE = 22050
FULL_SCALE = 32767
TARGET_RMS_DB = -20
PEAK_CEILING_DB = -3
ATTACK = 0.006  # seconds; a sharper onset is heard as a click
RELEASE = 0.06

# A timbre is a list of partials: (frequency ratio, amplitude, decay speed relative to the fundamental).
BELL = [(1, 1.0, 1), (2, 0.3, 1.6), (3, 0.1, 2.5), (4.2, 0.04, 4)]
BRIGHT = [(1, 1.0, 1), (2, 0.5, 1.2), (2.76, 0.25, 1.8), (5.4, 0.06, 3)]
MARIMBA = [(1, 1.0, 1), (4, 0.22, 3.5), (9.2, 0.03, 8)]
SOFT = [(1, 1.0, 1), (2, 0.06, 2)]

# name: (seconds, timbre, decay time constant, [(onset in seconds, MIDI pitch, strength), ...])
SOUNDS = {
    # Two even strikes on one pitch, like a knock.
    "attention": (0.65, BELL, 0.12, [(0, 79, 0.9), (0.18, 79, 1)]),
    # A fast, high alternation across a tritone.
    "unsafe": (0.75, BRIGHT, 0.06, [(0.09 * i, 81 if i % 2 else 87, 1) for i in range(6)]),
    # Three rising notes, leaning on the last.
    "question": (0.65, MARIMBA, 0.10, [(0, 72, 0.7), (0.10, 76, 0.8), (0.20, 81, 1)]),
    # One brief, nearly pure note.
    "approved": (0.26, SOFT, 0.06, [(0, 69, 1)]),
    # Two slow, low, falling notes.
    "error": (0.80, MARIMBA, 0.14, [(0, 67, 1), (0.26, 61, 1)]),
    # A pickup that settles on a ringing major chord.
    "ended": (0.88, BELL, 0.20, [(0, 67, 0.7), (0.15, 64, 0.4), (0.16, 72, 0.8), (0.17, 76, 0.35)]),
}


def ramp(position):
    """Rise smoothly from 0 to 1 as position does, then stay at 1."""
    return math.sin(min(position, 1) * math.pi / 2) ** 2


def strike(t, pitch, timbre, decay):
    """Return the value of one note t seconds after its onset."""
    phase = math.tau * 440 * 2 ** ((pitch - 69) / 12) * t
    partials = (level * math.exp(-t * speed / decay) * math.sin(phase * ratio) for ratio, level, speed in timbre)
    return ramp(t / ATTACK) * sum(partials)


def synthesize(name):
    """Return the named sound as levelled 16-bit samples."""
    seconds, timbre, decay, notes = SOUNDS[name]
    count = round(seconds * RATE)
    samples = []
    for index in range(count):
        t = index / RATE
        value = sum(force * strike(t - onset, pitch, timbre, decay) for onset, pitch, force in notes if t >= onset)
        samples.append(value * ramp((count - 1 - index) / RATE / RELEASE))
    rms = math.sqrt(sum(value * value for value in samples) / count)
    gain = min(10 ** (TARGET_RMS_DB / 20) / rms, 10 ** (PEAK_CEILING_DB / 20) / max(map(abs, samples)))
    return [round(value * gain * FULL_SCALE) for value in samples]


def write_sounds(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name in SOUNDS:
        samples = synthesize(name)
        with wave.open(str(directory / f"{name}.wav"), "wb") as file:
            file.setnchannels(1)
            file.setsampwidth(2)
            file.setframerate(RATE)
            file.writeframes(struct.pack(f"{len(samples)}h", *samples))  # wave expects native byte order


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIR", nargs="?", type=Path, default=SOUNDS_DIR)
    write_sounds(parser.parse_args().directory)
