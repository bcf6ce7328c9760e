"""Voice activity detection, frame by frame, with the pretrained Silero VAD.

    pip install ".[onnx]"
    python examples/voice_activity.py silero_vad.onnx speech.wav

The model's file is in the silero-vad package on PyPI. Nothing here loads torch.
"""

import argparse
import wave

import numpy as np

import gatewise

FRAME_SECONDS, CONTEXT_SECONDS = 0.032, 0.004


def read_windows(path):
    """Each frame after the end of the one before, as (frames, 1, samples), and the rate."""
    with wave.open(str(path)) as file:
        if file.getparams()[:3] not in ((1, 2, 8000), (1, 2, 16000)):
            raise SystemExit(f"{path} must be 16-bit mono, at 8 or 16 kHz")
        rate, samples = file.getframerate(), np.frombuffer(file.readframes(file.getnframes()), "<i2")
    frame, context = round(FRAME_SECONDS * rate), round(CONTEXT_SECONDS * rate)
    padded = np.pad(samples / np.float32(32768), (context, frame))
    return np.lib.stride_tricks.sliding_window_view(padded, context + frame)[::frame, None], rate


def main():
    parser = argparse.ArgumentParser(description="Prints when somebody speaks.")
    parser.add_argument("model", help="silero_vad.onnx")
    parser.add_argument("recording", metavar="WAV")
    arguments = parser.parse_args()
    windows, rate = read_windows(arguments.recording)

    vad = gatewise.Stream(
        arguments.model, example={"input": windows[0]}, state={"state": "stateN"}, constants={"sr": rate}
    )
    is_speech = [vad.step(window).item() > 0.5 for window in windows]

    edges = np.flatnonzero(np.diff(is_speech, prepend=False, append=False)) * FRAME_SECONDS
    for start, end in edges.reshape(-1, 2):
        print(f"speech from {start:.2f} to {end:.2f} s")


if __name__ == "__main__":
    main()
