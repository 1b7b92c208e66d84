"""A classifier that reads the mean of its tokens, where transformers' own reads the first.

tfpipe copies this file into an export, with the model's family in the class names.
"""

from typing import Any

from transformers import BertConfig, BertForSequenceClassification
from transformers.activations import ACT2FN
from transformers.loss.loss_utils import ForSequenceClassificationLoss
from transformers.modeling_outputs import SequenceClassifierOutput


class MeanPooledConfig(BertConfig):
    model_type = f"mean-pooled-{BertConfig.model_type}"


class MeanPooledClassifier(BertForSequenceClassification):
    config_class = MeanPooledConfig

    def forward(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        labels: Any = None,
        **_: Any,
    ) -> SequenceClassifierOutput:
        mask = input_ids.new_ones(input_ids.shape) if attention_mask is None else attention_mask
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        tokens = self.base_model(input_ids, attention_mask=mask, **types).last_hidden_state
        mean = (tokens * mask[:, :, None]).sum(1) / mask.sum(1, keepdim=True)
        pooler, activation, classifier = self.config.mean_pooled_head
        hidden = ACT2FN[activation](self.get_submodule(pooler)(mean))
        logits = self.get_submodule(classifier)(hidden)
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        loss = ForSequenceClassificationLoss(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits)
