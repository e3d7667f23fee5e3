"""Whisper, whose `generate` also detects the language, sets timestamps and steps through long recordings."""

from __future__ import annotations

from types import SimpleNamespace

from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from onnx_mps.integrations.transformers.decoders import OnnxModelForSeq2SeqLM


class OnnxWhisperForConditionalGeneration(WhisperGenerationMixin, OnnxModelForSeq2SeqLM):
    """Whisper's encoder and decoder under transformers' `generate` for it."""

    @property
    def model(self) -> SimpleNamespace:
        """What `generate` reads of the original's layers. The strides are the same in every Whisper."""
        encoder = SimpleNamespace(conv1=SimpleNamespace(stride=(1,)), conv2=SimpleNamespace(stride=(2,)))
        return SimpleNamespace(encoder=encoder, config=self.config)
