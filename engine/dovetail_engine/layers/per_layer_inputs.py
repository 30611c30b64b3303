"""Per-layer embeddings: each token has a short vector for every layer, which it mixes in."""

from torch import Tensor

from dovetail_engine.layers.config import ModelConfig
from dovetail_engine.layers.embedding import TokenRows, TokenTable
from dovetail_engine.layers.linear import Linear
from dovetail_engine.layers.module import ForwardContext, Module
from dovetail_engine.layers.norm import HIDDEN, RMSNorm
from dovetail_engine.layers.share import Share
from dovetail_engine.layers.weights import WeightLoader

_INPUTS = "per_layer_inputs"


class PerLayerEmbedding(Module):
    """The mean, times √2, of a table's row and of a normalised projection of the embedding."""

    PREFIXES = "model.embed_tokens_per_layer.", "model.per_layer_"
    _table: TokenTable

    def __init__(self, config: ModelConfig, width: int, table_scale: float) -> None:
        self._rows = TokenRows(config.vocab_size, config.num_layers * width)
        self._width = width
        self._table_scale = table_scale
        outputs = {"model.per_layer_model_projection": config.num_layers * width}
        self.projection = Linear(config.hidden_size, outputs, bias=False)
        self.norm = RMSNorm("model.per_layer_projection_norm", config, width)

    def split(self, share: Share) -> None:
        super().split(share)
        self._rows = self._rows._replace(share=share)

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        matrix = self._rows.take(loader.source, f"{self.PREFIXES[0]}weight")
        self._table = TokenTable(self._rows.pack(loader, matrix), self._rows.bounds)

    def forward(self, context: ForwardContext, embedded: Tensor) -> None:
        kernels = context.kernels
        inputs = self.projection.forward(context, embedded, _INPUTS)
        kernels.rowwise.scale(inputs, self.projection.in_features**-0.5)
        kernels.rowwise.rms_norm(by_layer := inputs.view(-1, self._width), self.norm.norm, by_layer)
        rows = context.buffer("per_layer_rows", inputs.shape[1])
        self._table.look_up(context, rows)
        kernels.rowwise.scale(rows, self._table_scale)
        kernels.rowwise.scale(inputs, 0.5**0.5, rows)


class PerLayerBranch(Module):
    """A gated block whose `up` is the layer's vector."""

    def __init__(self, layer: str, index: int, config: ModelConfig, width: int) -> None:
        self._config = config
        self._columns = slice(index * width, (index + 1) * width)
        hidden = config.hidden_size
        self.gate = Linear(hidden, {f"{layer}.per_layer_input_gate": width}, bias=False)
        self.down = Linear(width, {f"{layer}.per_layer_projection": hidden}, bias=False)
        self.norm = RMSNorm(f"{layer}.post_per_layer_input_norm", config)

    def forward(self, context: ForwardContext, x: Tensor) -> Tensor:
        width = self.down.in_features
        inputs = context.buffer(_INPUTS, self._config.num_layers * width)[:, self._columns]
        gates = self.gate.forward(context, x, "gate_up")
        gated = context.buffer("gated", width)
        context.kernels.rowwise.glu(gates, gated, self._config.gating, inputs)
        return self.norm.forward(context, self.down.forward(context, gated, HIDDEN))
