"""The built-in workload: WAV files of noise and tones, decoded to log-mel filterbanks."""

from __future__ import annotations

import shutil
import wave
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from unstall import wording
from unstall.errors import UnstallError

RATE = 16_000
WINDOW = 400  # 25 ms
HOP = 160  # 10 ms
FFT = 512
_FULL_SCALE = 32_768


class AudioClips(Dataset[tuple[torch.Tensor, int]]):
    """A sample is (frames x features of log-mel energy, the clip's number)."""

    def __init__(self, paths: list[str], features: int) -> None:
        self.paths = paths
        self._window = torch.hann_window(WINDOW)
        self._filters = mel_filters(features)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with wave.open(self.paths[index]) as file:
            pcm = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        signal = torch.from_numpy(pcm.astype(np.float32) / _FULL_SCALE)
        spectrum = torch.fft.rfft(signal.unfold(0, WINDOW, HOP) * self._window, n=FFT)
        power = spectrum.real.square() + spectrum.imag.square()
        return (power @ self._filters).clamp_min(1e-10).log(), index


def make_loader(folder: str, samples: int, batch_size: int, features: int, frames: int) -> DataLoader[object]:
    # As under torchrun. Otherwise the figures would mostly show how many cores torch can waste on small operations.
    torch.set_num_threads(1)
    clips = AudioClips(write_clips(Path(folder), samples, frames), features)
    return DataLoader(clips, batch_size, shuffle=True, generator=torch.Generator().manual_seed(0))


def write_clips(folder: Path, count: int, frames: int) -> list[str]:
    length = WINDOW + (frames - 1) * HOP
    if (needed := 2 * length * count) > (free := shutil.disk_usage(folder).free) / 2:
        raise UnstallError(
            f"The clips would take {wording.size(needed)}, and {folder.parent} has {wording.size(free)} free. "
            "Lower --samples or --frames, or name another --folder."
        )
    random = np.random.default_rng(0)
    phase_per_hz = np.arange(length, dtype=np.float32) * np.float32(2 * np.pi / RATE)
    paths = [str(folder / f"clip-{number}.wav") for number in range(count)]
    for path in paths:
        tones = np.sin(random.uniform(100, 4000, (3, 1)).astype(np.float32) * phase_per_hz).mean(axis=0)
        signal = 0.6 * tones + random.uniform(0.01, 0.3) * random.uniform(-1, 1, length)
        with wave.open(path, "wb") as file:
            file.setparams((1, 2, RATE, length, "NONE", ""))
            file.writeframes((signal * _FULL_SCALE).astype(np.int16).tobytes())
    return paths


def mel_filters(count: int) -> torch.Tensor:
    """Frequency bins x triangles, which are evenly spaced on the mel scale."""
    bins = torch.log1p(torch.linspace(0, RATE / 2, FFT // 2 + 1) / 700)
    spacing = bins[-1] / (count + 1)
    centres = spacing * torch.arange(1, count + 1)
    return (1 - (bins[:, None] - centres).abs() / spacing).clamp_min(0)
