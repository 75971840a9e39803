"""Gates that start as copies of the replaced blocks' neurons."""

import numpy as np
import pytest
from hdcc.compiler.graph.arrays import ArrayOps
from hdcc.compiler.mesh.features import encoded
from hdcc.surrogate.fitting import Recipe, Store, fit, gated
from hdcc.surrogate.fitting.neurons import copied_gates
from hdcc.surrogate.hosts import host_of, watching_neurons
from hdcc.surrogate.linear.window_stats import WindowStats
from hdcc.surrogate.text.passages import draw_passages
from hdcc.surrogate.text.reading import read_articles


def test_each_copy_follows_a_neuron_of_its_own(tiny_host, tiny_text, tmp_path, family, host_name):
    host = tiny_host(family, host_name)
    store = Store(host, tmp_path)
    passages = draw_passages(host, read_articles(tiny_text), 32, 32)
    train = store.capture(passages, (3, 3))
    start, survey = gated.start_regression(train, store, 0), WindowStats.of(train.stream())
    linear = start.mesh(survey.mean_mesh(), survey, 64)
    copies = copied_gates(host, linear, train, start.metric, 20)
    if family == "moe":
        assert copies == {}
        return

    x = train.x.read(range(8))
    with watching_neurons(host, 3) as inputs:
        host.start(passages.tokens[:8]).run(host.array(x), 3, 4)
    true = [host.numpy(rows).reshape(8, 32, -1)[:, 1:].reshape(8 * 31, -1) for rows in inputs()]
    z = encoded(ArrayOps(), linear.weights, x / linear.scale)[:, 1:].reshape(-1, 64)
    seen = ArrayOps().normalise(z, z)
    likeness = [
        np.corrcoef((seen @ copies[key].T).T, rows.T)[:20, 20:]
        for key, rows in zip("GV", true, strict=False)
    ]
    sources = likeness[0].argmax(1)
    assert len(set(sources)) == 20
    for each in likeness:
        assert each[np.arange(20), sources].min() > 0.7
    assert len(true) == (1 if family == "gpt2" else 2)


@pytest.mark.parametrize(
    ("model_type", "last_layer"),
    [("phi3", "mlp.down_proj"), ("opt", "fc2"), ("gpt_neox", "mlp.dense_4h_to_h")],
)
def test_other_kinds_of_mlp_give_their_neurons(tiny_host, model_type, last_layer):
    """The activation of what is watched must be what the MLP's last layer receives."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.activations import ACT2FN

    sizes = {"hidden_size": 64, "word_embed_proj_dim": 64, "intermediate_size": 96, "ffn_dim": 96}
    sizes |= {"vocab_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, pad_token_id=0, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    host = host_of(AutoModelForCausalLM.from_config(config).eval(), tiny_host().tokenizer, "tiny")
    received, layer = [], host.blocks[1].get_submodule(last_layer)
    layer.register_forward_pre_hook(lambda _, given: received.append(given[0]))
    with watching_neurons(host, 1) as inputs:
        host.final_states(np.arange(4, 20).reshape(2, 8))
    gate, *value = inputs()
    activation = ACT2FN[getattr(config, "hidden_act", None) or config.activation_function]
    made = activation(gate) * (value[0] if value else 1)
    torch.testing.assert_close(made, received[-1].reshape(16, 96))


def test_copies_train_to_a_closer_mesh_than_random_gates(bench, monkeypatch):
    def kl():
        report = fit(*bench(), (2, 3), Recipe(budget=30_000, endpoint_steps=60, steps=0)).report
        return report["candidates"][report["chosen"]]["validation"]["kl"]

    copied = kl()
    monkeypatch.setattr(gated, "copied_gates", lambda *_: {})
    assert copied < 0.98 * kl()
