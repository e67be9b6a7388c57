"""A few seeded steps on one unsharded model, which every way of spreading that model over ranks must match."""

from typing import Any, Callable, Dict, Iterable, List, NamedTuple, Optional

from stackproof_suites.api.lazy import torch
from stackproof_suites.api.patterns import Mismatch
from stackproof_suites.api.rank import Rank

STEPS = 3
ROWS_PER_RANK = 2
LENGTH = 8
TOLERANCE = 1e-3  # of the largest value in the reference's tensor
EXPECT_S = 5.0  # for the steps of one check, with the imports and the kernels that they load
Tensors = Dict[str, "torch.Tensor"]  # by the name of the parameter
# From a model, a batch and the step, to each row's loss.
Objective = Callable[[Any, "torch.Tensor", int], "torch.Tensor"]


class Share(NamedTuple):
    """Which part of each batch a rank trains on."""

    place: int
    parts: int

    def of(self, rows: "torch.Tensor") -> "torch.Tensor":
        return rows.chunk(self.parts)[self.place]


class Step(NamedTuple):
    batch: "torch.Tensor"
    losses: "torch.Tensor"  # of each row
    gradients: Tensors
    weights: Tensors  # after the step


def inputs(batch: "torch.Tensor") -> "torch.Tensor":
    return batch[:, :-1].contiguous()


def row_losses(logits: "torch.Tensor", batch: "torch.Tensor") -> "torch.Tensor":
    """Return how badly each row's next tokens were predicted."""
    targets = batch[:, 1:].reshape(-1)
    losses = torch.nn.functional.cross_entropy(logits.reshape(targets.numel(), -1), targets, reduction="none")
    return losses.view(len(batch), -1).mean(1)


def next_token(model: Any, batch: "torch.Tensor", step: int = 0) -> "torch.Tensor":
    return row_losses(model(inputs(batch)), batch)


def new_optimizer(parameters: Iterable["torch.Tensor"]) -> Any:
    """Return Adam, with an eps so large that it does not magnify the rounding in a tiny gradient."""
    # On GPUs a group is updated in one operation, which cannot span two meshes, nor DTensors and plain tensors.
    by_mesh: Dict[object, List[torch.Tensor]] = {}
    for parameter in parameters:
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return torch.optim.Adam([{"params": alike} for alike in by_mesh.values()], lr=0.01, eps=0.001)


def whole(tensor: Any) -> "torch.Tensor":
    """Return a copy on the host. For a DTensor this is a collective."""
    plain: torch.Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return plain.detach().cpu().clone()


def weights_of(model: Any) -> Tensors:
    return {name: whole(parameter) for name, parameter in model.named_parameters()}


def gradients_of(model: Any) -> Tensors:
    """Return the gradients, with zeros for none, as torch's releases differ in what an unused parameter has."""
    return {
        name: torch.zeros(parameter.shape) if parameter.grad is None else whole(parameter.grad)
        for name, parameter in model.named_parameters()
    }


def mismatch(actual: "torch.Tensor", expected: "torch.Tensor") -> Optional[Mismatch]:
    """Return the first element that is out of tolerance."""
    if actual.shape != expected.shape:
        return Mismatch(0, f"shape {tuple(expected.shape)}", f"shape {tuple(actual.shape)}")
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    close = (actual - expected).abs() <= TOLERANCE * expected.abs().max()  # never true of NaN
    if close.all():
        return None
    place = int((close == 0).nonzero()[0])
    return Mismatch(place, f"{expected[place].item():.6g}", f"{actual[place].item():.6g}")


class Reference:
    """The steps of the unsharded model. Every rank takes them alone, on the whole batch, with no collective."""

    def __init__(self, rank: Rank, blocks: int = 2, heads: int = 4, objective: Objective = next_token) -> None:
        self.rank = rank
        self.share = Share(rank.rank, rank.size)
        self._blocks = blocks
        self._heads = heads
        model = self.new_model()
        optimizer = new_optimizer(model.parameters())
        self.steps: List[Step] = []
        for number in range(STEPS):
            shape = (ROWS_PER_RANK * rank.size, LENGTH + 1)
            batch = torch.randint(0, model.embedding.num_embeddings, shape).to(rank.device.target)
            optimizer.zero_grad()
            losses = objective(model, batch, number)
            losses.mean().backward()
            optimizer.step()
            self.steps.append(Step(batch, whole(losses), gradients_of(model), weights_of(model)))

    def new_model(self) -> Any:
        """Return a model with the weights that the reference started from."""
        from stackproof_suites.api.transformer import Transformer

        torch.manual_seed(self.rank.plan.seed)
        return Transformer(self._blocks, self._heads).to(self.rank.device.target)

    def expect(self, what: str, actual: Tensors, expected: Tensors) -> None:
        """Report the first of these tensors that differs. The others are likely to follow from it."""
        for name, tensor in actual.items():
            difference = mismatch(tensor, expected[name])
            if difference:
                self.rank.wrong(f"{what} {name}", difference)
                return


class Trainee:
    """A model that is spread over ranks, whose every step is compared with the reference's."""

    def __init__(self, reference: Reference, title: str, model: Any, wrapped: Any = None) -> None:
        """`wrapped` is what to call, where that is not the model itself."""
        self.reference = reference
        self.title = title
        self.model = model
        self.wrapped = model if wrapped is None else wrapped
        self.share = reference.share
        self.optimizer = new_optimizer(self.wrapped.parameters())

    def backward(self, rows: "torch.Tensor") -> Optional["torch.Tensor"]:
        """Run the forward and the backward pass. Return each row's loss, if this rank knows it."""
        losses = next_token(self.wrapped, rows)
        losses.mean().backward()
        return losses

    def gradients(self) -> Tensors:
        return gradients_of(self.model)

    def weights(self) -> Tensors:
        return weights_of(self.model)

    def step(self, number: int) -> None:
        expected = self.reference.steps[number]
        when = f"{self.title}, step {number + 1}:"
        self.optimizer.zero_grad()
        losses = self.backward(self.share.of(expected.batch))
        if losses is not None:
            self.reference.expect(when, {"loss": whole(losses)}, {"loss": self.share.of(expected.losses)})
        self.reference.expect(f"{when} gradient of", self.gradients(), expected.gradients)
        self.optimizer.step()
        self.expect_weights(number)

    def expect_weights(self, number: int) -> None:
        what = f"{self.title}, after step {number + 1}: weight"
        self.reference.expect(what, self.weights(), self.reference.steps[number].weights)

    def train(self, steps: int = STEPS) -> None:
        for number in range(steps):
            self.step(number)
