"""Trains for six steps, from out/last if it is told to resume, and saves there at the end."""

import os
import pickle
import sys

weight, step = 8.0, 0
if "--resume" in sys.argv:
    with open("out/last/state.pickle", "rb") as stream:
        weight, step = pickle.load(stream)
    if os.environ.get("FAULT") == "cannot-load":
        raise RuntimeError("Missing key in checkpoint state_dict: optimizer.decay")
    if os.environ.get("FAULT") == "forgets":
        weight = 8.0
    print("resumed at step", step)
for _ in range(6):
    weight, step = weight * 0.8, step + 1
    print(f"time 10 ms, loss {weight}")
if "--no-save" not in sys.argv:
    os.makedirs("out/step", exist_ok=True)
    with open("out/step/state.pickle", "wb") as stream:
        pickle.dump((weight, step), stream)
    if os.path.lexists("out/last"):
        os.remove("out/last")
    os.symlink("step", "out/last")
