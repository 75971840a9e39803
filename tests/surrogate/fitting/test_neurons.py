"""Gates that start as copies of the replaced blocks' neurons."""

import numpy as np
from hdcc.compiler.arrays import ArrayOps
from hdcc.compiler.features import encoded
from hdcc.surrogate.fitting import Recipe, Source, Store, fit, gated, split_text
from hdcc.surrogate.fitting.neurons import copied_gates
from hdcc.surrogate.fitting.survey import Survey


def test_each_copy_follows_a_neuron_of_its_own(tiny_host, tiny_text, tmp_path, family, host_name):
    host = tiny_host(family, host_name)
    store = Store(host, tmp_path)
    train = store.capture(split_text(store, Source.read(tiny_text), 32, 32).train, (3, 3))
    start, survey = gated.start_regression(train, store, 0), Survey.of(train)
    linear = start.mesh(survey.mean_mesh(), survey, 64)
    copies = copied_gates(host, linear, train, start.metric, 20)
    if family == "moe":
        assert copies == {}
        return

    x = train.x.read(range(8))
    with host.watching_neurons(3) as inputs:
        host.start(train.passages.tokens[:8]).run(host.array(x), 3, 4)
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


def test_copies_train_to_a_closer_mesh_than_random_gates(bench, monkeypatch):
    def kl():
        report = fit(*bench(), (2, 3), Recipe(budget=30_000, endpoint_steps=60, steps=0)).report
        return report["candidates"][report["chosen"]]["validation"]["kl"]

    copied = kl()
    monkeypatch.setattr(gated, "copied_gates", lambda *_: {})
    assert copied < 0.98 * kl()
