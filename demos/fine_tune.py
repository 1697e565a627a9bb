"""Fine-tune the mask decoder on int8 embeddings, save the model, and load it again.

This toy example teaches the model to select the cup when you click on the coffee. Replace the image,
prompt and mask with your own.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from segment_anything.modeling import Sam

import freesam

SAMPLE = Path(freesam.__file__).parent / "data" / "coffee.jpg"
CLICK, CUP = [[290, 145]], [170, 16, 412, 306]


def train(sam: Sam, predictor: freesam.SamPredictor, target: np.ndarray, steps: int) -> None:
    """target: the H x W bool mask that CLICK should give on the predictor's image."""
    embedding = predictor.get_image_embedding()  # the encoder is frozen, so this serves every step
    point = predictor.transform.apply_coords(np.array([CLICK]), predictor.original_size)
    coords = torch.tensor(point, dtype=torch.float32, device=sam.device)
    wanted = torch.tensor(target, dtype=torch.float32, device=sam.device)
    with torch.no_grad():
        sparse, dense = sam.prompt_encoder((coords, coords.new_ones(1, 1)), boxes=None, masks=None)
        positions = sam.prompt_encoder.get_dense_pe()
    optimizer = torch.optim.Adam(sam.mask_decoder.parameters(), lr=1e-4)
    for step in range(steps):
        logits, _ = sam.mask_decoder(embedding, positions, sparse, dense, multimask_output=False)
        logits = sam.postprocess_masks(logits, predictor.input_size, predictor.original_size)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[0, 0], wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step + 1}: loss {loss.item():.4f}")


def click_iou(predictor: freesam.SamPredictor, target: np.ndarray) -> float:
    mask = predictor.predict(CLICK, [1], multimask_output=False)[0][0]
    return (mask & target).sum() / max((mask | target).sum(), 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="vit_b")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output", type=Path, default=Path("out/tuned.safetensors"))
    args = parser.parse_args(argv)

    sam = freesam.load(args.model)
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(SAMPLE)
    target = predictor.predict(box=CUP, multimask_output=False)[0][0]
    print(f"IoU before: {click_iou(predictor, target):.3f}")
    train(sam, predictor, target, args.steps)

    args.output.parent.mkdir(parents=True, exist_ok=True)
    freesam.save(sam, args.output)
    tuned = freesam.SamPredictor(freesam.load(args.output))  # or any command's --model
    tuned.set_image(SAMPLE)
    print(f"IoU of {args.output}: {click_iou(tuned, target):.3f}")


if __name__ == "__main__":
    main()
