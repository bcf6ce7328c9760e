"""Take the noise out of speech, frame by frame, with the pretrained GTCRN.

    pip install ".[onnx]"
    python examples/denoise.py gtcrn_simple.onnx noisy.wav clean.wav

The model's file is in its authors' repository, Xiaobin-Rong/gtcrn. Nothing here loads torch.
"""

import argparse
import os
import wave

import numpy as np

import gatewise

RATE, SIZE, HOP = 16000, 512, 256
# It is applied twice, and its squares add up to one where frames overlap.
WINDOW = np.sin(np.pi * np.arange(SIZE) / SIZE).astype(np.float32)


def denoised(model, samples):
    stream = gatewise.Stream(
        model,
        example={"mix": np.zeros((1, SIZE // 2 + 1, 1, 2), np.float32)},
        state={name: f"{name}_out" for name in ("conv_cache", "tra_cache", "inter_cache")},
    )
    noisy = np.pad(samples, (HOP, SIZE))
    clean = np.zeros_like(noisy)
    for start in range(0, len(noisy) - SIZE + 1, HOP):
        spectrum = np.fft.rfft(noisy[start : start + SIZE] * WINDOW)
        enhanced = stream.step(spectrum.view(np.float32).reshape(1, -1, 1, 2))
        clean[start : start + SIZE] += np.fft.irfft(enhanced.view(np.complex64).ravel()) * WINDOW
    return clean[HOP:-SIZE]


def main():
    parser = argparse.ArgumentParser(description="Writes a recording of speech without its noise.")
    parser.add_argument("model", help="gtcrn_simple.onnx")
    parser.add_argument("noisy", help="a WAV file")
    parser.add_argument("clean", help="the WAV file to write")
    arguments = parser.parse_args()
    if os.path.exists(arguments.clean):
        raise SystemExit(f"{arguments.clean} exists already")
    with wave.open(arguments.noisy) as file:
        if (settings := file.getparams())[:3] != (1, 2, RATE):
            raise SystemExit(f"{arguments.noisy} must be 16-bit mono, at 16 kHz")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    levels = np.clip(np.rint(denoised(arguments.model, samples) * 32768), -32768, 32767)
    with wave.open(arguments.clean, "wb") as file:
        file.setparams(settings)
        file.writeframes(levels.astype("<i2").tobytes())


if __name__ == "__main__":
    main()
