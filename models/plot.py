"""Draw speed against accuracy for ViT-H, from the files in models/results/.

python -m models.plot
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

RESULTS = Path(__file__).with_name("results")
LABELS = {
    "freesam-int8": "freesam int8",
    "freesam-calibrated": "freesam int8, calibrated",
    "freesam-fp16": "freesam fp16",
    "freesam-bf16": "freesam bf16",
    "compiled": "compiled fp16",
    "transformers": "transformers fp16",
    "stock-fp16": "segment-anything fp16",
}


def main() -> None:
    speed, accuracy = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("speed", "accuracy"))
    times = {
        row["route"]: row["ms"] for row in speed["results"] if (row["model"], row["batch"]) == ("vit_h", 1)
    }
    times["freesam-calibrated"] = times["freesam-int8"]  # the same kernels with other weights
    errors = {row["route"]: row["mean_error"] for row in accuracy["results"] if row["model"] == "vit_h"}
    figure, axes = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for route, label in LABELS.items():
        place = 1000 / times[route], errors[route]
        axes.scatter(*place, s=60, color="tab:blue" if route.startswith("freesam") else "tab:grey", zorder=2)
        below = route in ("stock-fp16", "compiled", "freesam-calibrated")
        axes.annotate(label, place, xytext=(0, -16 if below else 8), textcoords="offset points", ha="center")
    axes.set(
        xlim=(-5, 165), ylim=(0, 0.013), xlabel="images per second", ylabel="embedding error against fp32"
    )
    axes.set_title(f"SAM ViT-H image encoder, batch 1, {speed['machine'].split(',')[0]}")
    axes.grid(alpha=0.3)
    figure.savefig(RESULTS / "speed_accuracy.png", dpi=110)


if __name__ == "__main__":
    main()
