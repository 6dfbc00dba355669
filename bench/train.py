"""Trains a small language model on the project's own docs, and saves each step in bf16, in the folder that is named."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 5
BATCH = (2, 256)


def main(folder: Path) -> None:
    text = "".join(page.read_text() for page in sorted(Path("docs").glob("*.md")))
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)
    # After long training, the weights in fp32 lie anywhere between two values of bf16, and so more of them cross over.
    torch.manual_seed(0)
    with torch.no_grad():
        for weights in model.parameters():
            weights *= 1 + (torch.rand_like(weights) - 0.5) / 128
    folder.mkdir()
    for step, batch in enumerate(tokens.split(BATCH[0] * BATCH[1])[: STEPS + 1]):
        if step:
            model(input_ids=batch.view(BATCH), labels=batch.view(BATCH)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        rounded = {name: weights.detach().to(torch.bfloat16) for name, weights in model.named_parameters()}
        # Its length changes the header's, and so shifts every tensor.
        save_file(rounded, folder / f"{step}.safetensors", metadata={"notes": "step " * 2 * step})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
