"""One way to drive a tiny model on either host, and a reference that does not use `attach`."""

import inspect
from functools import cache

import numpy as np
import pytest
from hdcc.compiler import compile_mesh
from hdcc.runtime import load
from hdcc.surrogate.hosts import find_stack


class Driver:
    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    def chunked(self, tokens, sizes, cache=None):
        cache = self.cache() if cache is None else cache
        pieces = np.split(tokens, np.cumsum(sizes)[:-1], axis=1)
        return np.concatenate([self.logits(piece, cache) for piece in pieces], axis=1)

    def greedy_uncached(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(np.array([tokens]))[0, -1].argmax()))
        return tokens[len(prompt) :]

    def reference(self, tokens, programs):
        """Logits of a model that is still native, with each program called for its blocks."""
        blocks = find_stack(self.model).blocks
        native = list(blocks)
        for program in programs:
            first, last = program.blocks
            for index in range(first, last + 1):
                call = program if index == first else np.copy
                blocks[index] = self.calling(native[index], call)
        try:
            return self.logits(tokens)
        finally:
            for index, block in enumerate(native):
                blocks[index] = block


class TorchDriver(Driver):
    @property
    def keyword(self):
        accepted = inspect.signature(self.model.forward).parameters
        return "cache" if "cache" in accepted else "past_key_values"

    def cache(self):
        from transformers import DynamicCache

        return DynamicCache(config=self.model.config)

    def logits(self, tokens, cache=None, **arrays):
        import torch

        options = {key: torch.as_tensor(value) for key, value in arrays.items()}
        options |= {"use_cache": cache is not None, self.keyword: cache}
        with torch.no_grad():
            ids = None if tokens is None else torch.as_tensor(tokens)
            return self.model(ids, **options).logits.float().numpy()

    def generate(self, prompts, count, **options):
        import torch

        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(p)) + list(p) for p in prompts])
        options = {"do_sample": False, "eos_token_id": -1, "max_new_tokens": count} | options
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts])
        return self.model.generate(ids, attention_mask=mask, **options)[:, width:].tolist()

    def trim(self, cache, count):
        cache.crop(-count)

    def weights(self):
        return dict(self.model.named_parameters())

    def calling(self, block, call):
        import torch

        module = torch.nn.Module()
        module.forward = lambda x, *a, **k: torch.tensor(call(x.float().numpy())).to(x.dtype)
        return module


class MlxDriver(Driver):
    def cache(self):
        from mlx_lm.models.cache import make_prompt_cache

        return make_prompt_cache(self.model)

    def logits(self, tokens, cache=None):
        import mlx.core as mx

        return np.array(self.model(mx.array(tokens), cache=cache).astype(mx.float32))

    def generate(self, prompts, count, **options):
        import mlx.core as mx
        from mlx_lm.generate import BatchGenerator, generate_step

        if len(prompts) == 1:
            steps = generate_step(mx.array(prompts[0]), self.model, max_tokens=count, **options)
            return [[token for token, _ in steps]]
        generator = BatchGenerator(self.model, max_tokens=count, **options)
        made = {uid: [] for uid in generator.insert([list(map(int, p)) for p in prompts])}
        while responses := generator.next_generated():
            for response in responses:
                made[response.uid].append(response.token)
        generator.close()
        return list(made.values())

    def trim(self, cache, count):
        from mlx_lm.models.cache import trim_prompt_cache

        assert trim_prompt_cache(cache, count) == count

    def weights(self):
        from mlx.utils import tree_flatten

        return dict(tree_flatten(self.model.parameters()))

    def calling(self, block, call):
        import mlx.core as mx

        class Caller:
            def __getattr__(self, name):
                return getattr(block, name)

            def __call__(self, x, *args, **kwargs):
                return mx.array(call(np.array(x.astype(mx.float32)))).astype(x.dtype)

        return Caller()


@pytest.fixture(scope="session")
def drive():
    """`drive(model, tokenizer=None)`."""

    def make(model, tokenizer=None):
        return (MlxDriver if isinstance(model, dict) else TorchDriver)(model, tokenizer)

    return make


@pytest.fixture(scope="session")
def tiny(tiny_folder, drive):
    """`tiny(family, host, bits=None, **options)`: a driver for a freshly loaded native model."""

    def make(family="llama", host="transformers", bits=None, **options):
        folder = str(tiny_folder(family, host, bits))
        if host == "mlx":
            import mlx_lm

            return drive(*mlx_lm.load(folder))
        from transformers import AutoModelForCausalLM, AutoTokenizer

        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        return drive(model, AutoTokenizer.from_pretrained(folder))

    return make


@pytest.fixture(scope="session")
def program(tiny_mesh):
    """`program(first, last)`: a compiled causal mesh, different for each window."""

    @cache
    def make(first=2, last=3, seed=0):
        return load(compile_mesh(tiny_mesh((first, last), seed + 8 * first + last)).data)

    return make


@pytest.fixture
def tokens():
    return np.random.default_rng(0).integers(5, 128, (2, 13))


@pytest.fixture(scope="session")
def close():
    """For logits that differ only by the host's own float noise. Lost state moves them by 0.1."""
    return lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=3e-3)
