"""Text classification with BERT under Hugging Face's Trainer. Each batch is padded to its longest row."""

from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lanework.sample_nets.scripts.harness import Harness, print_digest

BATCHES_PER_EPOCH = 100


class HarnessCallback(transformers.TrainerCallback):
    def __init__(self, harness: Harness) -> None:
        self.harness = harness

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.harness.begin_step()

    def on_step_end(self, _: object, __: object, control: Any, **___: object) -> None:
        control.should_training_stop = not self.harness.begin_step()


def collate(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": tokens[:, 0] % 2}


def main() -> None:
    harness = Harness(warm_up_steps=300)
    config = transformers.BertConfig()
    max_length, batch = (128, 32) if harness.big else (24, 4)
    if not harness.big:
        config.update({"vocab_size": 64, "hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2})
    model = transformers.BertForSequenceClassification(config)
    lengths = torch.randint(max_length // 4, max_length + 1, (BATCHES_PER_EPOCH * batch,)).tolist()
    rows = [{"input_ids": torch.randint(1, config.vocab_size, (length,))} for length in lengths]
    with TemporaryDirectory() as output_dir:
        arguments = transformers.TrainingArguments(
            output_dir,
            max_steps=harness.max_steps,
            per_device_train_batch_size=batch,
            bf16=harness.on_gpu,
            torch_compile_mode=harness.compile_mode,
            logging_steps=10,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        callbacks = [HarnessCallback(harness)]
        transformers.Trainer(model, arguments, collate, train_dataset=rows, callbacks=callbacks).train()
    print_digest(model.parameters())


if __name__ == "__main__":
    main()
