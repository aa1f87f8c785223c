"""The optimizers, each with its formula and its defaults."""

from ._optim import Embeddings, Optimizer


class SGD(Optimizer):
    """w -= lr g, where g is the gradient plus `weight_decay` times w."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay}
        super().__init__("sgd", embeddings, settings, average, stochastic_rounding)


class Adam(Optimizer):
    """Adam, with each row's own bias correction. Its states are `m`, `v` and `beta12t`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adam", embeddings, settings, average, stochastic_rounding)


class AdamW(Optimizer):
    """As `Adam`, but the decay shrinks a row, and does not enter its gradient."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adamw", embeddings, settings, average, stochastic_rounding)


class Adagrad(Optimizer):
    """s += g²; w -= lr g / (√s + eps). Its state is `state_sum`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        *,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__("adagrad", embeddings, settings, average, stochastic_rounding)


class RowwiseAdagrad(Optimizer):
    """s += the mean of g² over the row; w -= lr g / (√s + eps), as FBGEMM's and TorchRec's.

    Its state is `state_sum`, with one number for each row.
    """

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        super().__init__("rowwise_adagrad", embeddings, settings, average, stochastic_rounding)


class RMSprop(Optimizer):
    """v = alpha v + (1 - alpha) g²; w -= lr g / (√v + eps). Its state is `v`."""

    def __init__(
        self,
        embeddings: Embeddings,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        average: bool = False,
        stochastic_rounding: bool = True,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__("rmsprop", embeddings, settings, average, stochastic_rounding)
