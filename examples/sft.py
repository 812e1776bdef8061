"""Fine-tune with TRL on a `trl-sft` export, as it is.

tokentape export out --format trl-sft
python examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import argparse

import torch
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("weights", help="the folder or hub id of a model with the captured vocabulary")
parser.add_argument("export", help="the DIR of `tokentape export`")
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
config = SFTConfig(
    "out/sft",
    max_length=None,  # TRL would cut rows silently. `tokentape export --max-tokens` does not.
    num_train_epochs=2,
    logging_steps=1,
    save_strategy="no",
    bf16=has_gpu,
    use_cpu=not has_gpu,
)
rows = load_dataset("parquet", data_files=f"{args.export}/*/*.parquet", split="train")
trainer = SFTTrainer(args.weights, config, train_dataset=rows)
trainer.train()
print("Losses:", *(entry["loss"] for entry in trainer.state.log_history if "loss" in entry))
