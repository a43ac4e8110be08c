"""Score matching without iteration, for an energy that is linear in its parameters."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ebm.derivatives import energy
from ebm.errors import EBMError
from ebm.losses.exact import ExactScoreMatching
from ebm.losses.nonnegative import NonNegativeScoreMatching

MOST_PARAMETERS = 5000
Net = TypeVar("Net", bound=nn.Module)


def solve_linear(
    net: Net, x: Any, loss: ExactScoreMatching | NonNegativeScoreMatching | None = None
) -> Net:
    """Set the parameters of `net` to the minimiser of the loss on `x`, and return it.

    If E = θ·φ(x) + b(x), the loss is ½θᵀAθ − θᵀc plus a constant, and θ = A⁺c. Its gradient is then
    affine, so one evaluation for each parameter gives A exactly. Directions that the rows leave
    free are set to zero.
    """
    loss, rows = loss or ExactScoreMatching(), torch.as_tensor(x).double()
    if not isinstance(loss, ExactScoreMatching | NonNegativeScoreMatching):
        raise EBMError("Only the exact and the non-negative loss have a closed-form minimiser.")
    double = copy.deepcopy(net).double()
    free = [parameter for parameter in double.parameters() if parameter.requires_grad]
    count = sum(parameter.numel() for parameter in free)
    if not 0 < count <= MOST_PARAMETERS:
        raise EBMError(f"The solver takes 1 to {MOST_PARAMETERS} parameters, not {count}.")

    def energies(theta: Tensor) -> Tensor:
        vector_to_parameters(theta, free)
        return energy(double, rows[:64])

    def gradient(theta: Tensor) -> Tensor:
        vector_to_parameters(theta, free)
        with torch.enable_grad():
            parts = torch.autograd.grad(loss(double, rows), free, materialize_grads=True)
        return parameters_to_vector(part.contiguous() for part in parts)

    a, b = torch.randn(2, count, generator=torch.Generator().manual_seed(0)).to(rows)
    if not torch.allclose(energies(a) + energies(b), 2 * energies((a + b) / 2), atol=1e-8):
        raise EBMError(f"{type(net).__name__} is not linear in its parameters; train it instead.")
    at_zero = gradient(0 * a)
    matrix = torch.stack([gradient(unit) - at_zero for unit in torch.eye(count).to(rows)])
    # Equilibrated, so that columns in very different units do not look singular.
    scale = matrix.diagonal().abs().rsqrt().nan_to_num(posinf=0)
    inverse = torch.linalg.pinv(matrix * scale * scale[:, None], rtol=1e-11, hermitian=True)
    vector_to_parameters(-scale * (inverse @ (scale * at_zero)), free)
    net.load_state_dict(double.state_dict())
    return net
