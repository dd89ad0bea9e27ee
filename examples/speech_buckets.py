"""Trains a small CTC model on audio files of many lengths, from two sources, in batches of like length."""

import argparse
import random
import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import unstall

RATE = 16_000
TONES = 8
SOURCES = {"studio": (RATE, "wav"), "podcast": (48_000, "ogg")}


def write_clips(folder, count):
    """Each clip is a row of tones in noise, and its transcript is their numbers."""
    draw, clips = np.random.default_rng(0), []
    for number in range(count):
        source = "podcast" if number % 3 == 0 else "studio"
        (rate, suffix), tones = SOURCES[source], draw.integers(1, TONES, draw.integers(3, 16))
        wave = np.sin(2 * np.pi * 300 * np.outer(tones, np.arange(rate // 4)) / rate).ravel()
        path = folder / f"{number}.{suffix}"
        soundfile.write(path, 0.5 * wave + 0.02 * draw.standard_normal(len(wave)), rate)
        clips.append((path, source, tones))
    return clips


class Clips(Dataset):
    def __init__(self, clips):
        self.clips = clips

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        path, source, tones = self.clips[index]
        unstall.tag(source)
        wave, rate = soundfile.read(path, dtype="float32")
        if rate != RATE:
            wave = np.convolve(wave, np.hanning(31) / 15, "same")[:: rate // RATE].astype(np.float32)
        spectrum = torch.stft(torch.from_numpy(wave), 256, 320, window=torch.hann_window(256), return_complex=True)
        return spectrum.abs().log1p().T, torch.from_numpy(tones)


class Buckets:
    def __init__(self, clips, batch_size):
        by_length = sorted(range(len(clips)), key=lambda index: len(clips[index][2]))
        self.batches = [by_length[start : start + batch_size] for start in range(0, len(clips), batch_size)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self.batches)))


def collate(samples):
    features, transcripts = zip(*samples, strict=True)
    lengths = [torch.tensor([len(each) for each in part]) for part in (features, transcripts)]
    return nn.utils.rnn.pad_sequence(features), torch.cat(transcripts), *lengths


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.GRU(129, 64), nn.Linear(64, TONES)

    def forward(self, features):
        return self.head(self.encoder(features)[0]).log_softmax(-1)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    arguments = parser.parse_args()

    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    clips = write_clips(folder, 320)
    loader = DataLoader(Clips(clips), batch_sampler=Buckets(clips, 16), collate_fn=collate)
    model, ctc = Recogniser(), nn.CTCLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for epoch in range(1, arguments.epochs + 1):
        for features, transcripts, frames, letters in loader:
            loss = ctc(model(features), transcripts, frames, letters)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
