# Ranks: 1
# Fails with: the compiled gradient is off by
import torch

torch.manual_seed(0)
torch.set_num_threads(1)
embedding, norm = torch.nn.Embedding(4, 192), torch.nn.LayerNorm(192)
tokens = torch.randint(4, (4, 8))


def loss(tokens):
    hidden = embedding(tokens)
    return (hidden + norm(hidden)).tanh().sum()


(right,) = torch.autograd.grad(loss(tokens), embedding.weight)
(compiled,) = torch.autograd.grad(torch.compile(loss)(tokens), embedding.weight)
assert torch.allclose(compiled, right, atol=1e-3), f"the compiled gradient is off by {(compiled - right).abs().max()}"
