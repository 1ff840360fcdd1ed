import torch
import torch.distributed as dist
from job import digest, report
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

dist.init_process_group("commbackend")
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    max_steps=6,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    save_steps=3,
    report_to="none",
)

torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(100, (49, 12))]

before = digest(model)
trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
trainer.train()
report("trainer", before, [digest(model), trainer.evaluate()["eval_loss"]])
dist.destroy_process_group()
