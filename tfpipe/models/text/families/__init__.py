"""The families of text encoder, by transformers' `model_type`."""

from tfpipe.models.text.families import bert, deberta, electra, modernbert, mpnet
from tfpipe.models.text.families.base import Family

FAMILIES: dict[str, Family] = {
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "distilbert": bert.DISTILBERT,
    "deberta-v2": deberta.DEBERTA,
    "electra": electra.ELECTRA,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": mpnet.MPNET,
}
