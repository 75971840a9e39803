"""Training the blocks that follow a mesh."""

import numpy as np
import pytest
import torch
from hdcc.runtime.errors import HdccError
from hdcc.surrogate import attach, load_model
from transformers import Trainer, TrainingArguments


def trainable(tiny, program):
    model = attach(tiny("qwen3").model, program()).train().requires_grad_(False)
    model.model.layers[4:].requires_grad_(True)
    return model


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradient(tiny, program, tokens, reentrant):
    model, ids = trainable(tiny, program), torch.tensor(tokens)

    def gradient():
        model.zero_grad()
        model(ids, labels=ids).loss.backward()
        return model.model.layers[4].mlp.up_proj.weight.grad

    expected = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert expected.any() and torch.equal(gradient(), expected)
    for earlier in (model.model.layers[1], model.model.embed_tokens):
        earlier.requires_grad_(True)
        with pytest.raises(HdccError, match="no gradient passes"):
            gradient()
        earlier.requires_grad_(False)


def test_a_trainer_resumes_and_restores_its_best_checkpoint(tiny, program, tokens, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in tokens.tolist()]
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "max_steps": 2}

    def trained(folder, resume=None, **options):
        model = trainable(tiny, program)
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.01}
        settings = TrainingArguments(tmp_path / folder, bf16=True, **steps | quiet | options)
        Trainer(model, settings, train_dataset=rows, eval_dataset=rows).train(resume)
        return model.model.layers[4].mlp.up_proj.weight

    def saved(name):
        return load_model(tmp_path / name).model.layers[4].mlp.up_proj.weight

    worst_is_best = {"metric_for_best_model": "loss", "greater_is_better": True}
    restored = trained("a", load_best_model_at_end=True, **worst_is_best)
    assert torch.equal(restored, saved("a/checkpoint-1"))
    assert not torch.equal(restored, saved("a/checkpoint-2"))
    resumed = trained("b", resume=str(tmp_path / "a/checkpoint-1"))
    np.testing.assert_allclose(resumed.detach(), saved("a/checkpoint-2").detach(), atol=1e-6)
