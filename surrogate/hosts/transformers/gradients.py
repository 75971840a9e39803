"""What the backward pass meets at a mesh, through which no gradient passes."""

from itertools import takewhile
from typing import Any, NoReturn

import torch

from ..runs import Run
from .structure import find_stack


class Barrier:
    """Refuses the backward pass if it has anything to train before the mesh."""

    def __init__(self, model: Any, run: Run) -> None:
        self.model, self.run = model, run

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        # For gradient checkpointing, transformers makes the embeddings' output ask for a gradient
        # that nothing uses. The blocks after the mesh need that request passed on.
        if getattr(self.model, "_require_grads_hooks", None) and not self._trains_before(x):
            return y.requires_grad_()
        guarded: torch.Tensor = _NoGradient.apply(x, [y], self.run)  # type: ignore[no-untyped-call]
        return guarded

    def _trains_before(self, x: torch.Tensor) -> bool:
        """Checkpointing may hide weights from the graph, so the model is asked too."""
        stack = find_stack(self.model)
        earlier = [w for block in list(stack.blocks)[: self.run.first] for w in block.parameters()]
        if x.grad_fn is None:  # The mesh is itself being checkpointed, and sees no graph at all.
            ahead = takewhile(lambda child: child is not stack.blocks, stack.owner.children())
            earlier += [weight for child in ahead for weight in child.parameters()]
        if any(weight.requires_grad for weight in earlier):
            return True
        waiting: list[Any] = [x.grad_fn]
        seen = {None}
        while waiting:
            if (node := waiting.pop()) not in seen:
                if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
                    return True
                seen.add(node)
                waiting += [parent for parent, _ in node.next_functions]
        return isinstance(x, torch.nn.Parameter)


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass outside `no_grad` go on, and stops the backward one."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, boxed: list[torch.Tensor], own: Run) -> torch.Tensor:
        context.run = own
        return boxed[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise context.run.gradient_error()
