"""A Hugging Face chat model, run inside the worker with transformers."""

import threading
import time
from typing import Any

from shunter.providers import quirks
from shunter.providers.base import CallResult, Fault, Remedy
from shunter.providers.events import Emit
from shunter.tasks.errors import ConfigError
from shunter.tasks.messages import alternating
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.outcome import Reply
from shunter.tasks.prompts.prompt import Prompt
from shunter.tasks.text import well_formed

_PARAMETERS = ("temperature", "top_p", "top_k", "seed", "stop")
_DEFAULT_MAX_TOKENS = 512

# One generation already uses every core, and torch's random seed belongs to the whole process.
_GENERATING = threading.Lock()


class LocalProvider:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._tokenizer: Any = None
        self._network: Any = None

    def prepare(self) -> None:
        if self._network is not None:
            return
        name, upstream = self._model.name, self._model.upstream
        try:
            import torch
            import transformers
        except ImportError:
            raise ConfigError(
                f"The model {name!r} needs Shunter's 'local' extra; run: pip install torch transformers"
            ) from None
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        gpu = torch.cuda.is_available()
        try:
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(upstream)
            # Most processors are far slower in half precision.
            network = transformers.AutoModelForCausalLM.from_pretrained(upstream, dtype="auto" if gpu else "float32")
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot load {upstream} for the model {name!r}: {str(error).splitlines()[0]}") from None
        if not self._tokenizer.chat_template:
            raise ConfigError(f"{upstream} has no chat template; the model {name!r} needs a chat model.")
        self._network = network.to("cuda" if gpu else "cpu").eval()

    def call(self, prompt: Prompt, emit: Emit | None = None) -> CallResult:
        prompt = quirks.format_in_words(quirks.adapt(prompt, _PARAMETERS))
        with _GENERATING:
            return CallResult(self._generate(prompt, emit), prompt.adjustments)

    def _generate(self, prompt: Prompt, emit: Emit | None) -> Reply | Fault:
        import jinja2
        import torch

        if prompt.tools or any(message.images or message.tool_calls for message in prompt.messages):
            return Fault(Remedy.MOVE, "rejected", "A local model takes no images and no tools.")
        system, turns = alternating(prompt.messages)
        chat = [{"role": "system", "content": well_formed(system)}] if system else []
        chat += [{"role": turn.role, "content": well_formed(turn.text)} for turn in turns]
        try:
            inputs = self._tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
            ).to(self._network.device)
        except jinja2.TemplateError as error:
            return Fault(Remedy.MOVE, "rejected", f"The model's chat template refuses these messages: {error}")
        length = inputs["input_ids"].shape[1]
        window = getattr(self._network.config, "max_position_embeddings", None) or 10**9
        if length >= window:
            return Fault(Remedy.MOVE, "too_long", f"The prompt has {length:,} tokens; the window is {window:,}.")

        limit = min(prompt.max_tokens or _DEFAULT_MAX_TOKENS, window - length)
        stops = prompt.sampling.get("stop") or None
        options = {k: v for k, v in prompt.sampling.items() if k in ("temperature", "top_p", "top_k")}
        sampled = bool(options) and options.get("temperature") != 0
        if "seed" in prompt.sampling:
            torch.manual_seed(prompt.sampling["seed"])
        started = time.monotonic()
        with torch.inference_mode():
            tokens = self._network.generate(
                **inputs,
                **(options if sampled else {}),
                do_sample=sampled,
                max_new_tokens=limit,
                max_time=prompt.timeout_s,
                stop_strings=stops,
                # A stop string is generated before it is detected, so streaming would leak it.
                streamer=_streamer(self._tokenizer, emit) if emit and not stops else None,
                tokenizer=self._tokenizer,
            )[0, length:].tolist()
        if time.monotonic() - started > prompt.timeout_s:
            return Fault(Remedy.MOVE, "timeout", f"No full reply within {prompt.timeout_s:g} s.")

        whole = text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        for stop in stops or ():
            text = text.partition(stop)[0]
        ended = text != whole or tokens[-1] in self._tokenizer.all_special_ids or len(tokens) < limit
        return Reply(text.strip(), "stop" if ended else "length", Usage(length, len(tokens)), self._model.upstream)


def _streamer(tokenizer: Any, emit: Emit) -> Any:
    """Return a streamer that holds white space back until a word follows, since the final reply is stripped."""
    import transformers

    pending_space: str | None = None

    def take(text: str, stream_end: bool = False) -> None:
        nonlocal pending_space
        text = text.lstrip() if pending_space is None else pending_space + text
        if words := text.rstrip():
            emit(words)
        pending_space = text[len(words) :] if words or pending_space is not None else None

    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.on_finalized_text = take
    return streamer
