"""SASRec (Kang and McAuley, 2018): a causal transformer that predicts each next item."""

from recframe.nn.transformer_config import TransformerConfig
from recframe.nn.transformer_model import TransformerModel
from recframe.plugin import register


@register
class Sasrec(TransformerModel[TransformerConfig]):
    pass
