import deepspeed
import torch
from job import digest, loss_of, make_data, make_model, report

deepspeed.init_distributed(dist_backend="commbackend")

for stage in (1, 2, 3):
    model = make_model()
    before = digest(model)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, _, loader, _ = deepspeed.initialize(
        model=model, optimizer=optimizer, training_data=make_data(), config=config
    )
    for batch in loader:
        engine.backward(loss_of(engine, batch))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        report(f"zero{stage}", before, digest(model))
torch.distributed.destroy_process_group()
