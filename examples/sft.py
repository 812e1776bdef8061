"""Fine-tune with TRL on a `trl-sft` export, as it is.

tokentape export out --format trl-sft
python examples/sft.py HuggingFaceTB/SmolLM2-135M-Instruct out
"""

import argparse
from pathlib import Path

import torch
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("weights", help="the folder or hub id of a model with the captured vocabulary")
parser.add_argument("export", help="the DIR of `tokentape export`, or one run in it")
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
if Path(args.export, "manifest.json").exists():
    rows = load_dataset(args.export)  # One run. Its card names the splits.
else:
    files = Path(args.export).glob("*/*.parquet")
    trained = [str(file) for file in files if not file.name.startswith("eval-")]
    rows = load_dataset("parquet", data_files=trained)
trainer = SFTTrainer(
    args.weights, config, train_dataset=rows["train"], eval_dataset=rows.get("eval")
)
trainer.train()
if "eval" in rows:
    print("Held-out loss:", trainer.evaluate()["eval_loss"])
print("Losses:", *(entry["loss"] for entry in trainer.state.log_history if "loss" in entry))
