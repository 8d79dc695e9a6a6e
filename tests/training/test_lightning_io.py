"""Real Lightning trainers. Every rank draws the same batches, so the number of ranks does not change the result."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import shardbook
from opaque_tensors import Scaled
from rank_layouts import assert_same, read_all
from shardbook.checkpoint import Checkpoint
from shardbook.dist_checkpointing import ShardedTensor
from shardbook.errors import CheckpointError
from shardbook.formats import registry
from shardbook.tensors import in_memory
from shardbook.training.lightning_io import DistributedCheckpointIO, DistributedCheckpointStrategy

pytestmark = pytest.mark.filterwarnings("ignore:::lightning.*")


class Model(lightning.LightningModule):
    """`table` is split by rows over the ranks, and `net` is replicated."""

    _ddp_params_and_buffers_to_ignore = ("table.weight",)

    def __init__(self, rank=0, ranks=1):
        super().__init__()
        torch.manual_seed(0)
        self.place = rank, ranks
        self.table = nn.Embedding.from_pretrained(torch.randn(4, 3).chunk(ranks)[rank].clone(), freeze=False)
        self.net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))

    def sharded_state_dict(self):
        return {"table.weight": ShardedTensor.from_rank_offsets("table.weight", self.table.weight, (0, *self.place))}

    def training_step(self, *_):
        batch = torch.randn(8, 3, generator=torch.Generator().manual_seed(self.global_step))
        batch = batch.to(self.device)
        return (self.net(batch) - batch).square().mean() + self.table.weight.square().sum()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(list(self.parameters())[::-1], lr=0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8), "interval": "step"}]


def fit(steps, folder, resume=None, model=None, **options):
    model = model or Model()
    keep_last = ModelCheckpoint(folder, "{step}", every_n_train_steps=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_steps=steps, accelerator="cpu", callbacks=keep_last, **quiet, **options)
    trainer.fit(model, torch.utils.data.DataLoader(range(100)), ckpt_path=resume)
    assert trainer.global_step == steps
    return dict(model.state_dict())


def fit_on_ranks(steps, folder, resume=None):
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    strategy = DistributedCheckpointStrategy()
    return fit(steps, folder, resume, Model(rank, ranks), devices=ranks, strategy=strategy)


def test_two_ranks_save_and_any_number_resumes(tmp_path):
    def story():
        if torch.distributed.get_rank() == 0:  # as Lightning's own strategies would call it: an error, not a hang
            with pytest.raises(CheckpointError, match="DistributedCheckpointStrategy"):
                DistributedCheckpointIO().save_checkpoint({}, tmp_path / "never")
        straight = fit_on_ranks(6, tmp_path / "straight")
        halfway = fit_on_ranks(3, tmp_path / "run")
        return straight, halfway, fit_on_ranks(6, tmp_path / "resumed", tmp_path / "run" / "step=3.ckpt")

    straight, halfway, resumed = zip(*shardbook.launch(story, 2), strict=True)
    for rank in range(2):
        assert_same(resumed[rank], straight[rank])

    (folder,) = (tmp_path / "run").iterdir()  # the earlier steps have been removed
    assert {path.name[:3] for path in folder.glob("*.distcp")} == {"__0", "__1"}
    saved = read_all(checkpoint := shardbook.open(folder))
    assert checkpoint.step == 3 and saved["optimizer.state.exp_avg.table.weight"].shape == (4, 3)
    assert_same(
        {name: saved[name] for name in halfway[0]},
        halfway[0] | {"table.weight": torch.cat([each["table.weight"] for each in halfway])},
    )

    expected = straight[0] | {"table.weight": torch.cat([each["table.weight"] for each in straight])}
    assert_same(fit(6, tmp_path / "alone", folder, plugins=[DistributedCheckpointIO()]), expected)
    registry.write(checkpoint, tmp_path / "one.ckpt", "ckpt")
    assert_same(fit(6, tmp_path / "stock", tmp_path / "one.ckpt"), expected)
    assert_same(fit(6, tmp_path / "switched", tmp_path / "one.ckpt", plugins=[DistributedCheckpointIO()]), expected)


def test_lightning_resumes_from_state_that_it_did_not_write(tmp_path):
    class Unscheduled(Model):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    weights = fit(3, tmp_path / "run", model=(model := Unscheduled()))
    (optimizer,) = model.trainer.optimizers
    moments = {
        f"optimizer.state.{kind}.{name}": optimizer.state[parameter][kind]
        for name, parameter in model.named_parameters()
        for kind in ("exp_avg", "exp_avg_sq")
    }
    group = optimizer.param_groups[0] | {"params": [name for name, _ in model.named_parameters()]}
    tensors = {name: in_memory(tensor) for name, tensor in (weights | moments).items()}
    source = Checkpoint("zero", tensors, {"optimizer": {"param_groups": [group]}}, step=3)
    registry.write(source, tmp_path / "x.ckpt", "ckpt")
    assert_same(Unscheduled.load_from_checkpoint(tmp_path / "x.ckpt").cpu().state_dict(), weights)
    assert_same(fit(6, tmp_path / "a", tmp_path / "x.ckpt", Unscheduled()), fit(6, tmp_path / "b", model=Unscheduled()))


def test_tensor_subclasses_are_saved_by_value(tmp_path):
    values = torch.arange(6.0).reshape(2, 3)
    state_dict = {"weight": Scaled(values), "layer._extra_state": Scaled(values)}
    DistributedCheckpointIO().save_checkpoint({"state_dict": state_dict}, tmp_path / "ckpt")
    loaded = DistributedCheckpointIO().load_checkpoint(tmp_path / "ckpt")["state_dict"]
    assert {name: tensor.tolist() for name, tensor in loaded.items()} == dict.fromkeys(state_dict, values.tolist())
