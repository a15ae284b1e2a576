"""A sample whose model is a script, and a chat template with thoughts and tools for tiny models."""

import numpy as np

from jaxmm.inputs.prompt import Prompt
from jaxmm.outputs.generation import Sample
from jaxmm.scheduling.sequence import Sampling, Sequence, TokenScore

HERMES = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{{ '<think></think>' if enable_thinking is false }}{% endif %}"""


def labelled_turns(gap):
    """A template that has `gap` after each role's colon, but for the one that opens an answer."""
    return (
        "{% for m in messages %}{{ m.role }}:" + gap + "{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )


def tool(name, required=None, strict=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": "Does it", "parameters": parameters}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def new_sample(steering, tokenizer, prompt, max_tokens=9999):
    sampling = Sampling(params=steering.params, stop_token_ids=steering.stop_token_ids)
    sequence = Sequence(prompt=Prompt(list(prompt)), max_length=len(prompt) + max_tokens, sampling=sampling)
    return Sample(sequence, tokenizer, steering)


def play(sample, tokens):
    """The sample after these tokens, or None if a mask is in their way. Its `pieces` are a stream's."""
    sample.pieces = []
    for token in tokens:
        if any(not mask[token // 32] >> token % 32 & 1 for mask in sample.sequence.sampling.masks):
            return None
        ended = sample.add_token(TokenScore(token, 0.0, {}))
        sample.pieces.append(sample.take_new())
        if ended:
            break
    return sample


def at_random(sample, rng, weights):
    """Tokens for `play`, drawn from those that are allowed."""
    while True:
        allowed = np.flatnonzero(
            np.unpackbits(sample.sequence.sampling.masks[0].view(np.uint8), bitorder="little")
        )
        yield int(rng.choice(allowed, p=weights[allowed] / weights[allowed].sum()))
