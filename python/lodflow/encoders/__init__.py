"""Pretrained text encoders, such as BERT, without padding and without PyTorch.

>>> Encoder("sentence-transformers/all-MiniLM-L6-v2").encode(["A text.", "Another."]).shape
(2, 384)
"""

try:
    from lodflow.encoders._encoder import Encoder
    from lodflow.encoders._entities import Entity
    from lodflow.encoders._tokenizer import TruncationWarning
except ModuleNotFoundError as error:
    message = f'lodflow.encoders needs {error.name}; pip install "lodflow[encoders]"'
    raise ModuleNotFoundError(message, name=error.name) from None

__all__ = ["Encoder", "Entity", "TruncationWarning"]

for _public in (Encoder, Entity, TruncationWarning):
    _public.__module__ = __name__
