"""Sound files of any shape, and the means to measure one."""

import math
import struct
import wave
from array import array

PCM, FLOAT = 1, 3


def tone(level=0.5, frames=800):
    return [level * math.sin(n * math.pi / 8) for n in range(frames)]


def chunk(name, body):
    return name + struct.pack("<I", len(body)) + body + bytes(len(body) % 2)


def encode(sample, encoding, bits):
    if encoding == FLOAT:
        return struct.pack("<f" if bits == 32 else "<d", sample)
    value = round(sample * (2 ** (bits - 1) - 1))
    return bytes([value + 128]) if bits == 8 else value.to_bytes(bits // 8, "little", signed=True)


def wav(samples=None, encoding=PCM, bits=16, channels=1, rate=8000, extensible=False, before=b""):
    frame = channels * bits // 8
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else encoding, channels, rate, rate * frame, frame, bits)
    if extensible:
        header += struct.pack("<HHIH14x", 22, bits, 0, encoding)
    data = b"".join(encode(each, encoding, bits) for each in (tone() if samples is None else samples))
    return chunk(b"RIFF", b"WAVE" + before + chunk(b"fmt ", header) + chunk(b"data", data))


def mp3(frames=20):
    """MPEG-1 layer III, mono, 44.1 kHz. Each granule holds one spectral line, which sounds as a low hum."""
    granule = f"{5:012b}{0:09b}{200:08b}{0:04b}0{0:015b}{0:04b}{0:03b}001"
    line = "0111" + "0"  # the quadruple (1, 0, 0, 0) in count1 table B, and its sign
    bits = "0" * 18 + granule * 2 + (line * 2).ljust(16, "0")
    return (b"\xff\xfb\x90\xc0" + int(bits, 2).to_bytes(len(bits) // 8, "big")).ljust(417, b"\0") * frames


def levels(path):
    """The RMS and the peak of a 16-bit file, in dBFS."""
    with wave.open(str(path)) as file:
        samples = array("h", file.readframes(file.getnframes()))
    rms = math.sqrt(sum(each * each for each in samples) / len(samples))
    return tuple(20 * math.log10(each / 32768) for each in (rms, max(map(abs, samples))))
